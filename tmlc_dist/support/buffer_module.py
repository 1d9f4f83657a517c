"""A torch module whose whole state is declared by class annotations."""

from inspect import get_annotations
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tmlc_dist.support.tensors import select_prefix


class BufferModule(nn.Module):
    """Each attribute annotated as `Tensor` is a buffer, and each annotated as a `BufferModule` is a submodule.

    The buffers never change. Their names are keys of stored models: renaming one needs a migration.
    """

    _field_types: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        hints = get_annotations(cls, eval_str=True).items()
        fields = {
            name: hint for name, hint in hints if isinstance(hint, type) and issubclass(hint, Tensor | BufferModule)
        }
        cls._field_types = cls._field_types | fields

    def __init__(self, **state: Any) -> None:
        """`state` has a tensor, NumPy array or submodule for every annotated attribute."""
        super().__init__()
        for name, field_type in self._field_types.items():
            if field_type is Tensor:
                self.register_buffer(name, torch.as_tensor(state[name]))
            else:
                self.add_module(name, state[name])
        self.arrays = self._create_arrays()  # the buffers in NumPy, for CPU kernels and for branches while exporting

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> Self:
        return cls(
            **{
                name: state[name] if field_type is Tensor else field_type.from_state_dict(select_prefix(state, name))
                for name, field_type in cls._field_types.items()
            }
        )

    def replace_buffers(self, **changes: Any) -> Self:
        return type(self)(**self._buffers | self._modules | changes)

    def _create_arrays(self) -> SimpleNamespace:
        return SimpleNamespace({name: buffer.cpu().numpy() for name, buffer in self.named_buffers(recurse=False)})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "arrays"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.arrays = self._create_arrays()
