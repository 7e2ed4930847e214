"""Repack calibrated codes into the layouts that engines read. Nothing here rounds."""

VERSION = 1

CHECKS = {
    "files_meet_contract": "Tensors, scales and configs are what each chosen engine expects.",
    "engine_maps_every_tensor": "Names and shapes survive each engine version's own weight "
    "mapper for this architecture (TensorRT-LLM#14561).",
    "nothing_is_lost": "Every tensor of the source is there, with its tokenizer, chat template "
    "and config.",
    "logits_match_plan": "Logits computed from the files match those of the calibrated model.",
}
