"""A sum of partial products."""

from torch import Tensor


class Sum:
    """Kept in fp32 from the second term on. May modify its inputs in place."""

    value: Tensor

    def add(self, term: Tensor) -> None:
        self.value = self.value.float().add_(term) if hasattr(self, "value") else term
