"""The device that is measured."""

import platform
import re
from pathlib import Path

import torch

from fused_softmax.runtime.targets import target_of


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_processor_name()}, {torch.get_num_threads()} threads"
    return f"Running on {target_of(device)}: {hardware}; PyTorch {torch.__version__}"


def _processor_name() -> str:
    """On Arm, Linux gives a maker's and a part's number in place of a name."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "CPU part" in fields:
        return f"{platform.machine()}, implementer {fields['CPU implementer']}, part {fields['CPU part']}"
    return fields["model name"]
