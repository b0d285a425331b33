"""Images, documents and videos: decoding, caching, geometry, vision results and drawing."""
