"""The device that is measured."""

from pathlib import Path

import torch

from fused_softmax.runtime.targets import target_of


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
        hardware = f"{model}, {torch.get_num_threads()} threads"
    return f"Running on {target_of(device)}: {hardware}; PyTorch {torch.__version__}"
