"""SAM 3's whole checkpoint, detector and tracker, with tiny random weights."""

from openvlharness.hub.models import quiet_transformers

WIDTH = 128  # the tracker cuts it into memories of 64
SMALL = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
TINY, STACK = {**SMALL, "num_hidden_layers": 1}, {**SMALL, "num_layers": 1}
SIDE = 112


def save_tiny_sam3(folder):
    """Save a tiny SAM 3 checkpoint that reports every phrase as present."""
    quiet_transformers()
    import torch
    import transformers as library
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {symbol: index for index, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = library.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    backbone = {"image_size": SIDE, "window_size": 4, "global_attn_indexes": [0]}
    vision = {
        "model_type": "sam3_vision_model",
        "fpn_hidden_size": WIDTH,
        "backbone_config": {**TINY, **backbone, "model_type": "sam3_vit_model"},
    }
    config = library.Sam3VideoConfig(
        detector_config={
            "model_type": "sam3",
            "vision_config": dict(vision),
            "text_config": {**TINY, "max_position_embeddings": 32, "vocab_size": len(tokenizer)},
            "geometry_encoder_config": STACK,
            "detr_encoder_config": STACK,
            "detr_decoder_config": {**STACK, "num_queries": 2},
            "mask_decoder_config": {"hidden_size": WIDTH, "num_attention_heads": 2},
        },
        tracker_config={
            "model_type": "sam3_tracker_video",
            "image_size": SIDE,
            "vision_config": dict(vision),
            "prompt_encoder_config": {"hidden_size": WIDTH},
            "mask_decoder_config": {"hidden_size": WIDTH, "mlp_dim": 32, "num_attention_heads": 2},
            "memory_attention_hidden_size": WIDTH,
            "memory_attention_num_layers": 1,
            "memory_attention_feed_forward_hidden_size": WIDTH,
            "memory_encoder_hidden_size": WIDTH,
            "memory_encoder_output_channels": 64,
            "mask_downsampler_embed_dim": WIDTH,
            "memory_fuser_embed_dim": WIDTH,
            "memory_fuser_intermediate_dim": 32,
        },
        low_res_mask_size=4 * SIDE // 14,
        score_threshold_detection=0.0,
        new_det_thresh=0.0,
    )
    torch.manual_seed(0)
    model = library.Sam3VideoModel(config)
    with torch.no_grad():
        model.tracker_model.mask_decoder.pred_obj_score_head.proj_out.bias += 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
