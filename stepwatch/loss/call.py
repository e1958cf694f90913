"""One call of `weighted_loss`."""

import torch
from torch import Tensor

from stepwatch.compat.autograd import version_of
from stepwatch.compat.tensors import widen
from stepwatch.compat.trees import whole
from stepwatch.core.progress import DIVISOR, TOTAL, WEIGHT
from stepwatch.loss.ledger import Ledger, loss_dtype, mean_of

_TAKE_MEAN = "Take its mean, or use weighted_loss(loss.sum(), loss.numel())."


def scalar(tensor: Tensor, name: str = "The loss", mend: str = _TAKE_MEAN) -> Tensor:
    if type(tensor) is Tensor and not tensor.ndim:
        return tensor
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {tuple(tensor.shape)}. {mend}")
    return whole(tensor).reshape(())


def quotient(total: Tensor, weight: Tensor) -> Tensor:
    dtype = loss_dtype(total)
    weight = weight.to(total.device, dtype)
    empty = weight == 0
    return torch.where(empty, 0.0, total.to(dtype) / torch.where(empty, 1.0, weight))


class Call:
    """A total and its weight.

    Attributes:
        entry: Their float64 copies, as a microbatch's entry.
        compiled: Whether it was made in compiled code, which has a result of its own.
        counted: Whether a backward pass has gone through it.
    """

    counted = False

    def __init__(
        self, ledger: Ledger, total: Tensor, weight: Tensor | float, *, compiled: bool = False
    ) -> None:
        self._ledger, self.compiled = ledger, compiled
        self.entry, mean = ledger.open(total, weight)
        self.dtype, self.device = mean.dtype, mean.device
        self._means, self._memory = [mean], mean.untyped_storage()

    def result(self) -> Tensor:
        """Hand over the mean loss, once. Its graph will hold this call, which must not hold it."""
        return self._means.pop()

    def mean(self) -> Tensor:
        """Work it out anew: the user may have changed the result in place."""
        return mean_of(self.entry).to(self.device, self.dtype)

    def derivative(self, gradient: Tensor) -> Tensor:
        """Pass a gradient back through `total / weight`, bit for bit as `quotient` does."""
        return self._ledger.pass_back(self.entry, gradient, 1, -1, relative=False)

    def count_as_mean(self) -> None:
        self.entry[TOTAL] = mean_of(self.entry)
        self.entry[DIVISOR].fill_(1.0)

    def gave(self, loss: Tensor) -> bool:
        """Whether `loss` is the tensor that this call returned, perhaps changed in place since."""
        return loss.data_ptr() == self._memory.data_ptr()

    def for_returned(self, loss: Tensor) -> "Call":
        """Return the call that stands for a whole returned loss, of which this one is a term."""
        if self.gave(loss) and not loss.is_inference() and not version_of(loss):
            return self
        entry = self.entry
        wide, weight = widen(loss).to(entry.device), entry[WEIGHT]
        # Where nothing was added after all, the total has digits that the loss lacks.
        unchanged = wide == mean_of(entry).to(self.dtype)
        call = Call(self._ledger, torch.where(unchanged, entry[TOTAL], wide * weight), weight)
        call.dtype = loss_dtype(loss)
        return call
