"""An accelerator for machines that have none: torch's private-use device, backed by host memory and CPU kernels.

With the folder above on PYTHONPATH, `import torch` loads it, in every process. Pairing drives it as it does CUDA.
"""


def register():
    import torch

    from standin import device, kernels, profiler

    torch.utils.rename_privateuse1_backend("standin")
    torch._register_device_module("standin", device)
    kernels.register()
    torch.profiler.profile = profiler.profile
