// Attaching files: the list of a draft's uploads, the file picker, and dropping and pasting.

const ACCEPTED_FILES = "image/*,video/*,audio/*,.heic,.heif,.avif,.pdf,.mkv";
let uploadQueue = Promise.resolve(); // one at a time, since the server limits how much it buffers

/**
 * The files of one draft, kept in `localStorage` under `key`. Each uploads immediately, so a bad
 * file is reported early, and a good one survives a reload.
 */
class AttachmentList {
  node = h("div.attachments");
  #items = [];
  #errors = [];
  #key;
  #maxBytes;
  #onError;

  constructor(key, maxBytes, onError) {
    [this.#key, this.#maxBytes, this.#onError] = [key, maxBytes, onError];
    this.restore(JSON.parse(localStorage.getItem(key)) ?? []);
  }

  get isEmpty() {
    return !this.#items.length;
  }

  /** Replaces the files by some that the server has already. */
  restore(uploads) {
    const toItem = (upload) => ({ name: upload.name, upload, node: h("div.attachment") });
    this.#items = uploads.map(toItem);
    for (const item of this.#items) this.#renderItem(item);
    this.#render();
  }

  add(files) {
    this.#errors = [];
    this.#onError("");
    for (const file of files) {
      if (file.size > this.#maxBytes) {
        const limit = `this page takes up to ${formatMegabytes(this.#maxBytes)}`;
        const size = formatMegabytes(file.size);
        this.#reportError(`${file.name} is ${size}, and ${limit}. Use the ovl command.`);
        continue;
      }
      this.#items.push({ name: file.name, file, node: h("div.attachment") });
      this.#upload(this.#items.at(-1));
    }
    this.#render();
  }

  /** Removes the files that were sent. Any that were added in the meantime stay. */
  removeUploads(ids) {
    this.#items = this.#items.filter((item) => !ids.includes(item.upload?.id));
    this.#render();
  }

  /** Waits for the uploads and returns their ids. One that lost its connection is sent again. */
  async getUploadIds() {
    const wanted = [...this.#items];
    this.#errors = [];
    await uploadQueue;
    for (const item of wanted) if (!item.upload && this.#items.includes(item)) this.#upload(item);
    await uploadQueue;
    const failed = wanted.find((item) => item.error);
    if (failed) throw failed.error;
    return wanted.filter((item) => this.#items.includes(item)).map((item) => item.upload.id);
  }

  #upload(item) {
    item.error = null;
    this.#renderItem(item);
    uploadQueue = uploadQueue.then(async () => {
      if (!this.#items.includes(item)) return;
      try {
        item.upload = await uploadFile(item.file);
      } catch (error) {
        item.error = error;
        if (error.status) this.#remove(item);
        this.#reportError(error.message);
      }
      this.#renderItem(item);
      this.#render();
    });
  }

  #reportError(message) {
    if (!this.#errors.includes(message)) this.#errors.push(message);
    this.#onError(this.#errors.join("\n"));
  }

  #remove(item) {
    this.#items = this.#items.filter((other) => other !== item);
    this.#render();
  }

  #render() {
    const uploads = compact(this.#items.map((item) => item.upload));
    storeLocally(this.#key, uploads.length && JSON.stringify(uploads));
    setChildren(
      this.node,
      this.#items.map((item) => item.node),
    );
  }

  #renderItem(item) {
    const { name, upload, error } = item;
    const previewUrl = upload && serverUrl(`api/uploads/${upload.id}`, { size: "small" });
    setChildren(
      item.node,
      previewUrl ? renderPreview(previewUrl) : h("span.preview", renderIcon("image")),
      h(
        "p",
        h("bdi", { title: name }, name),
        h("span.muted", upload?.detail ?? (error ? "Not sent yet" : "Sending…")),
      ),
      renderIconButton("cross", `Remove ${name}`, { click: () => this.#remove(item) }),
    );
  }
}

async function uploadFile(file) {
  try {
    await file.slice(0, 1).arrayBuffer(); // throws for a directory or a deleted file
  } catch {
    throw new ServerError(`${file.name} cannot be read. Choose files, not folders.`, 400);
  }
  return apiPost("uploads", file, { name: file.name });
}

/** Stores text in the browser. An empty value removes the entry. */
function storeLocally(key, text) {
  if (text) localStorage.setItem(key, text);
  else localStorage.removeItem(key);
}

/** Renders a hidden file input, and the drop zone that opens it. */
function renderFilePicker(what, onFiles) {
  const change = () => {
    onFiles([...input.files]);
    input.value = "";
  };
  const attributes = { type: "file", multiple: "", accept: ACCEPTED_FILES, hidden: "", change };
  const input = h("input", attributes);
  const dropzone = h(
    "button.dropzone",
    { type: "button", click: () => input.click() },
    renderIcon("image"),
    h("span.first", "Drop, paste or ", h("span.link", "choose"), ` ${what}`),
    h("span.more", "Add more"),
  );
  return { input, dropzone };
}

/** Calls `onFiles` with the files that are dropped or pasted anywhere on the page. */
function listenForFiles(onFiles) {
  const hasFiles = (data) => data?.types.includes("Files");
  const setDragging = (active) => document.body.classList.toggle("dragged-over", active);
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault();
    setDragging(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false));
  for (const type of ["drop", "paste"]) {
    document.addEventListener(type, (event) => {
      const data = event.dataTransfer ?? event.clipboardData;
      if (!hasFiles(data)) return;
      // Text copied from an office application also carries an image of itself: paste the text.
      if (type === "paste" && data.types.includes("text/rtf")) return;
      event.preventDefault();
      setDragging(false);
      onFiles([...data.files]);
    });
  }
}
