"""The front end of DeepSeek's multi-head latent attention, as Ascend's `npu_mla_prolog_v3` defines it."""
