"""Reads any stretch of any base weight from a checkpoint's safetensors files."""

import copy
import math
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from trainer.errors import UserError
from trainer.resources.hub import weight_files

# How multimodal checkpoints nest their text decoder: (published prefix, the decoder's own)
WRAPPERS = [("model.language_model.", "model."), ("language_model.", "")]
# Masks and frequencies that older versions of Transformers saved, and modules for speculative decoding
NOT_WEIGHTS = r"(attn|attention)\.(bias|masked_bias|causal_mask)$|inv_freq$|\bmtp"


class Weights(Protocol):
    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Elements start..stop of the flattened parameter, in whatever number type they are kept."""
        ...


class TensorFiles:
    """Safetensors files, by key. A file is mapped only while it is read, so its pages do not pile up."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read the weights in {path}: {error}. Download or copy it again.") from None
            self.shapes |= shapes
            self.paths |= dict.fromkeys(shapes, path)

    @classmethod
    def of_model(cls, folder: Path) -> TensorFiles:
        return cls([folder / name for name in weight_files(folder)])

    def tensor(self, key: str) -> Tensor:
        with safe_open(self.paths[key], "pt") as file:
            return file.get_tensor(key)

    def dtype(self, key: str) -> torch.dtype:
        return self.read(key, 0, 1).dtype

    def read(self, key: str, start: int, stop: int) -> Tensor:
        if not self.shapes[key]:
            return self.tensor(key).flatten()[start:stop]
        row = math.prod(self.shapes[key][1:])
        with safe_open(self.paths[key], "pt") as file:
            rows = file.get_slice(key)[start // row : math.ceil(stop / row)]
        return rows.flatten()[start % row :][: stop - start]


class BaseWeights:
    """A checkpoint's tensors under the names of the text decoder `lm`, as Transformers would load them."""

    def __init__(self, folder: Path, lm: Any) -> None:
        self.folder, self.files, self.lm = folder, TensorFiles.of_model(folder), lm
        self.wrapper = next((w for w in WRAPPERS if any(key.startswith(w[0]) for key in self.files.paths)), None)
        self.keys: dict[str, str] = {}  # name -> the one key that holds it
        self._converters: dict[str, tuple[str, Any]] = {}  # name -> what builds it from several keys
        self._converted: dict[str, Any] = {}
        self._unmatched: dict[str, str] = {}  # the name that a key would have -> that key
        self._match_keys()
        self._settle_ties()
        self._check(folder)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name in self.keys:
            return self.files.read(self.keys[name], start, stop)
        if name not in self._converted:
            first, converter = self._converters[name]
            fresh = copy.deepcopy(converter, {id(self.files): self.files})  # converting uses it up
            self._converted = fresh.convert(first, model=self.lm, config=self.lm.config)
        tensor = self._converted[name]
        return (tensor[0] if isinstance(tensor, list) else tensor).flatten()[start:stop]

    def published(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A whole parameter under the checkpoint's own keys."""
        if name in self.keys:
            return dict.fromkeys(self._aliases.get(name, [self.keys[name]]), tensor)
        outer, inner = self.wrapper or ("", "")
        tensors = revert_weight_conversion(self.lm, {name: tensor})
        return {key if key in self.files.paths else outer + key.removeprefix(inner): x for key, x in tensors.items()}

    def refuse_unused(self, overrides: Collection[str]) -> None:
        """A decoder's tensor with no place in it means that the config describes another model than was saved."""
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(self._unmatched))
        self.lm._adjust_missing_and_unexpected_keys(report)  # drops those that Transformers knows to be harmless
        parts = {name for module in (self.lm, self.lm.base_model) for name, _ in module.named_children()}
        config = self.lm.config
        count_key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        layers = getattr(config, count_key, math.inf)
        predicts_further = getattr(config, "num_nextn_predict_layers", 0)  # with layers after the last
        cut = count_key in overrides or "num_hidden_layers" in overrides or predicts_further
        beyond = {}  # key -> whether it is of a layer after the last
        for name in report.unexpected_keys:
            if name.partition(".")[0] in parts and not re.search(NOT_WEIGHTS, name):
                number = re.search(r"\.(\d+)\.", name)
                beyond[self._unmatched[name]] = bool(number and int(number[1]) >= layers)
        if unused := sorted(key for key, is_beyond in beyond.items() if not (cut and is_beyond)):
            shorter = f"To train only the first layers, set model.overrides.{count_key}={layers}."
            raise UserError(
                f"The checkpoint in {self.folder} holds {len(unused)} weights that its config has no place for: "
                f"{', '.join(unused[:3])}. Restore the config.json that it was saved with. "
                + (shorter if all(beyond.values()) else "To drop them, load and save it with Transformers.")
            )

    def _match_keys(self) -> None:
        expected = self.lm.state_dict()
        unwrap = {f"^{re.escape(self.wrapper[0])}": self.wrapper[1]} if self.wrapper else None
        transforms = get_model_conversion_mapping(self.lm, unwrap)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        for key in sorted(self.files.paths, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self.lm.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected and pattern is None:
                self.keys[name] = key
            elif name in expected:
                if name not in self._converters:
                    converter = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
                    first, *others = converter.target_patterns
                    for target in (first, *others):
                        self._converters[name.replace(first, target)] = name, converter
                self._converters[name][1].add_tensor(name, key, pattern, partial(self.files.tensor, key))
            elif not self.wrapper or key.startswith(self.wrapper[0]):
                self._unmatched[name] = key

    def _settle_ties(self) -> None:
        """A tied pair may be stored under either name or both. Stored copies that differ are not tied."""
        self._aliases: dict[str, list[str]] = {}
        owners: dict[Tensor, str] = {}
        for name, parameter in list(self.lm.named_parameters(remove_duplicate=False)):
            owner = owners.setdefault(parameter, name)
            if owner == name or name not in self.keys:
                continue
            key = self.keys.setdefault(owner, self.keys[name])
            if key == self.keys[name] or torch.equal(self.files.tensor(key), self.files.tensor(self.keys[name])):
                self._aliases[owner] = [key, self.keys[name]]
            else:
                module, _, attribute = name.rpartition(".")
                setattr(self.lm.get_submodule(module), attribute, copy.deepcopy(parameter))
                self.lm.config.tie_word_embeddings = False

    def _check(self, folder: Path) -> None:
        parameters = dict(self.lm.named_parameters())
        if missing := [name for name in parameters if name not in self.keys and name not in self._converters]:
            raise UserError(f"The checkpoint in {folder} lacks {len(missing)} weights: {', '.join(missing[:3])}.")
        for name, parameter in parameters.items():
            if name in self.keys and (stored := self.files.shapes[self.keys[name]]) != parameter.shape:
                raise UserError(
                    f"{self.keys[name]} in {folder} has shape {stored}, "
                    f"but config.json asks for {tuple(parameter.shape)}."
                )
