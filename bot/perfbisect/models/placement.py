"""Which of a model's weights the user's flags put on the GPUs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from perfbisect.flags import Flag, FlagTable, FlagTopic, KnownFlag, split_flags
from perfbisect.models.header import Header
from perfbisect.models.twins import layer_of


@dataclass(frozen=True)
class Placement:
    """Each count has a value for each test of a launch. Infinity stands for all layers."""

    gpu_layers: Sequence[float] = (math.inf,)  # So many of the last layers are offloaded.
    cpu_expert_layers: Sequence[float] = (0,)  # So many of the first layers keep their experts on the CPU.
    patterns: Sequence[str] = ()  # These place tensors by their names.

    def tells_layers_apart(self, header: Header) -> bool:
        """Return whether some layers are placed otherwise than others, which a cut would change."""
        total = header.count("block_count")
        if any(0 < count < total for count in (*self.gpu_layers, *self.cpu_expert_layers)):
            return True
        # The name of a device follows the equals sign, and may have a digit too.
        return any(re.search(r"\d|\\d", re.sub(r"=\w+", "", pattern)) for pattern in self.patterns)

    def share_on_gpus(self, header: Header | None) -> float:
        """Return the largest part of the weights that any test offloads, leaving the patterns aside."""
        gpu_layers = max(self.gpu_layers)
        if not (gpu_layers and header and header.tensors):
            return 1 if gpu_layers else 0
        first_offloaded = header.count("block_count") - gpu_layers
        offloaded = 0
        for tensor in header.tensors:
            layer = layer_of(tensor)
            if layer is None:
                is_offloaded = first_offloaded < 0
            else:
                is_kept_back = "_exps" in tensor.name and layer < min(self.cpu_expert_layers)
                is_offloaded = layer >= first_offloaded and not is_kept_back
            if is_offloaded:
                offloaded += tensor.size
        return offloaded / max(sum(tensor.size for tensor in header.tensors), 1)


def placement_in(args: Sequence[str], table: FlagTable[KnownFlag]) -> Placement:
    """Return what a program's arguments say. Where they say nothing, all layers are offloaded."""
    gpu_layers = []
    cpu_expert_layers = []
    patterns = []
    for flag in split_flags(args):
        name = table.name_of(flag.name)
        if table.is_about(name, FlagTopic.GPU_LAYERS):
            gpu_layers += _layer_counts(flag)
        elif table.is_about(name, FlagTopic.EXPERTS_ON_CPU):
            cpu_expert_layers += _layer_counts(flag)
        elif table.is_about(name, FlagTopic.TENSOR_PLACEMENT):
            patterns += flag.values
    usual = Placement()
    return Placement(gpu_layers or usual.gpu_layers, cpu_expert_layers or usual.cpu_expert_layers, patterns)


def _layer_counts(flag: Flag) -> list[float]:
    """Return the numbers in a flag's value. With none, as in `all` or `-1`, it means all layers."""
    numbers = re.findall(r"(?<![^,])\d{1,9}|(?<=\d-)\d{1,9}", ",".join(flag.values))
    return [float(number) for number in numbers] or [math.inf]
