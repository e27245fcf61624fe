"""Running a model one block at a time.

The model's own forward runs each time, so each block gets its true masks and arguments. Blocks that have had
their turn answer with a kept output, and the pass stops after the block whose turn it is.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mxarray.nn.batches import Batch


class Block(NamedTuple):
    module: torch.nn.Module
    chain: int
    """The number of the list of blocks that it is in."""


class _Stop(BaseException):
    """No `except Exception` in a model may swallow it."""


def _lists(module: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
    if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential)) and len(module) > 1:
        yield list(module)
    else:
        for child in module.children():
            yield from _lists(child)


def blocks_of(model: torch.nn.Module, batch: Batch) -> list[Block]:
    """From one whole pass: the members of the outermost lists that run once each, in the order of running."""
    lists, calls = list(_lists(model)), list[torch.nn.Module]()
    with contextlib.ExitStack() as stack:
        for module in {module for members in lists for module in members}:
            stack.enter_context(module.register_forward_hook(lambda module, *_: calls.append(module)))
        batch.run(model)
    chains = {
        module: number
        for number, members in enumerate(lists)
        if len(set(members)) == len(members) and [module for module in calls if module in members] == members
        for module in members
    }
    return [Block(module, chains[module]) for module in calls if module in chains]


@contextlib.contextmanager
def _answering(module: torch.nn.Module, answer: Callable[[], Any]) -> Iterator[None]:
    """Its hooks are passed over too, since the kept output has been through them."""
    vars(module)["_call_impl"] = lambda *_, **__: answer()
    try:
        yield
    finally:
        del vars(module)["_call_impl"]


class Runner:
    def __init__(self, model: torch.nn.Module, batches: list[Batch]) -> None:
        self._model, self._batches = model, batches
        self._done: list[Block] = []
        self._kept: list[dict[int, Any]] = [{} for _ in batches]
        """For each batch and chain, the output of its latest block."""
        self.skips = True

    def run(self, block: Block | None, number: int) -> None:
        """One batch, up to the end of `block`, or with None to the end."""
        kept = self._kept[number]

        def stop(module: torch.nn.Module, args: object, output: object) -> None:
            if self.skips and block is not None:
                kept[block.chain] = output
            raise _Stop

        with contextlib.ExitStack() as stack, contextlib.suppress(_Stop):
            for done in self._done if self.skips else ():
                stack.enter_context(_answering(done.module, functools.partial(kept.get, done.chain)))
            if block is not None:
                stack.enter_context(block.module.register_forward_hook(stop))
            self._batches[number].run(self._model)

    def finish(self, block: Block) -> None:
        self._done.append(block)
