"""Saving, resuming and exporting the synthetic job, as a user's script would."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from nvmebench.commands.verify.child.training import TrainingService
from nvmebench.commands.verify.messages import Export, ReadWeights, Resume, Save, Saved, Weights
from nvmebench.in_scripts import nvme_fp32_state_dict, restore_nvme_optimizer
from nvmebench.workers.messages import Message, Nothing


def _digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    return f"{tuple(tensor.shape)} {hashlib.sha256(data.data).hexdigest()}"


class ProofService(TrainingService):
    def parameter_groups(self, model: torch.nn.Module) -> list[Any]:
        """Biases apart, as trainers have them to spare them weight decay. Their sub-group is too small to swap."""
        trainable = super().parameter_groups(model)
        return [{"params": [one for one in trainable if one.dim() == dimensions]} for dimensions in (2, 1)]

    def _live_weights(self) -> Weights:
        """Those that the model computes with. Reading the optimizer's fp32 copies would alter what is then saved."""
        digests = {}
        for name, parameter in self.engine.module.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                digests[name] = _digest(parameter)
        return Weights(digests=digests)

    def _exported(self, command: Export) -> Mapping[str, torch.Tensor]:
        if command.way == "save_16bit_model":
            self.engine.save_16bit_model(command.folder, "16bit.pt")
            return {} if self.group.rank else torch.load(Path(command.folder, "16bit.pt"), weights_only=True)
        read = get_fp32_state_dict_from_zero_checkpoint if command.way == "zero_to_fp32" else nvme_fp32_state_dict
        return {} if self.group.rank else read(command.folder, exclude_frozen_parameters=command.trained_only)

    def _export(self, command: Export) -> Weights:
        dtype = next(self.engine.module.parameters()).dtype
        try:
            return Weights(digests={name: _digest(one.to(dtype)) for name, one in self._exported(command).items()})
        except Exception as error:
            return Weights(digests={}, error=f"{type(error).__name__}: {error}")

    def handle(self, command: Message) -> Message:
        match command:
            case ReadWeights():
                return self._live_weights()
            case Save():
                self.engine.save_checkpoint(command.folder)
                optimizer = self.engine.optimizer
                swapped = len(optimizer.optimizer_swapper.swap_params_info) if optimizer.swap_optimizer else 0
                return Saved(sub_groups=len(optimizer.fp16_groups), swapped_sub_groups=swapped)
            case Resume():
                self.engine.load_checkpoint(command.folder)
                if command.restores:
                    restore_nvme_optimizer(self.engine, command.folder)
                return Nothing()
            case Export():
                return self._export(command)
        return super().handle(command)
