"""Page-locked host buffers of an exact size. PyTorch's allocator rounds each one up to a power of two."""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError


def host_zeros(length: int, device: torch.device) -> Tensor:
    """[length] in fp32, in host memory that `device` can copy to and from asynchronously."""
    if device.type != "cuda" or not length:
        return torch.zeros(length)
    try:
        pages = mmap.mmap(-1, 4 * length, flags=mmap.MAP_PRIVATE)  # whole pages: no two registrations may overlap
    except OSError as error:
        raise UserError(
            f"This node cannot give a rank {4 * length / 2**30:,.1f} GiB of host memory for offloaded state or a "
            f"checkpoint ({error.strerror}). `trainer plan` says how much the job needs."
        ) from None
    array = np.frombuffer(pages, np.float32)
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0))
    weakref.finalize(array, _release, pages, array.ctypes.data, device).atexit = False
    return torch.from_numpy(array)


def _release(pages: mmap.mmap, address: int, device: torch.device) -> None:
    """`pages` is passed so that it stays mapped until no copy uses it."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)
