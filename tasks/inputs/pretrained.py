"""Loading a classic pipeline from a folder, the Hub or one file."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepsafe.storage.format.sealed import json_digest
from stepsafe.tasks.inputs.fetch import cache_folder
from stepsafe.tasks.inputs.models import ModelSource, shapes_in

# How the names of each model's tensors start in one file. Every such file has the denoiser.
_PREFIXES = {"unet": ("",), "transformer": ("",), "vae": ("first_stage_model.", "vae.")}
_TEXT_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")


def pretrained(kind: Any, source: ModelSource, quantization: Any, dtype: Any, **options: Any) -> Any:
    """`dtype` may be a mapping by component, with a default. A component that `options` sets to None is left out."""
    if source.configs is None:
        loading = {"revision": source.commit, "quantization_config": quantization, "dtype": dtype}
        return kind.from_pretrained(source.model, **loading, **options)
    # A pipeline's own from_single_file takes one dtype, cannot quantize, and fails if the file lacks a component.
    dtypes, keys = dtype if isinstance(dtype, Mapping) else {"default": dtype}, shapes_in(source.model)
    quantized = quantization.quant_mapping if quantization else {}
    has_text_encoders = any(key.startswith(_TEXT_ENCODERS) for key in keys)
    for name in [name for name in _PREFIXES if name in source.index and name not in options]:
        model = getattr(importlib.import_module("diffusers"), source.index[name][1])
        loading = {"subfolder": name, "dtype": dtypes.get(name, dtypes["default"])}
        in_file = any(key.startswith(_PREFIXES[name]) for key in keys)
        if in_file and name not in quantized:
            options[name] = model.from_single_file(source.model, config=source.configs, **loading)
        else:
            folder = _unpacked(model, source, loading) if in_file else source.configs
            options[name] = model.from_pretrained(folder, quantization_config=quantized.get(name), **loading)
    options.pop("variant", None)
    if "safety_checker" in source.index:
        options |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if not has_text_encoders:
        pipeline = kind.from_pretrained(source.configs, dtype=dtype, quantization_config=quantization, **options)
    elif others := sorted((dtypes.keys() | quantized.keys()) - {"default", *_PREFIXES}):
        raise ValueError(f"{others[0]} comes from the same file, and so can have no dtype or quantization of its own")
    else:
        pipeline = kind.from_single_file(source.model, config=source.configs, dtype=dtypes["default"], **options)
    if "v_pred" in keys:  # the mark of a model that predicts velocity, which the usual configs do not
        marked = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in keys}
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **marked)
    return pipeline


def _unpacked(model: Any, source: ModelSource, loading: Mapping[str, Any]) -> Path:
    """A folder with this model of the file. from_single_file would take its weights to be quantized already."""
    stat = os.stat(source.model)
    version = [source.model, source.configs, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, repr(loading)]
    if not (folder := cache_folder("models") / json_digest(version)).exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unpacked = model.from_single_file(source.model, config=source.configs, **loading)
            unpacked.save_pretrained(Path(scratch, "whole", loading["subfolder"]))
            with suppress(OSError):  # another rank was quicker
                Path(scratch, "whole").rename(folder)
    return folder
