"""The tiles that the sort cuts from each expert's slots."""

import pytest
import torch

from briskmoe.kernels.operands import Routing
from briskmoe.kernels.ops.sort import sort_slots
from support.layers import seeded
from support.rig import DEVICE, MAIN, case

LOADS = [0, 1, 8, 33, 160, 161, 270, 0, 853]


@pytest.mark.parametrize(("backend", "tile_tokens"), [case(MAIN, tokens) for tokens in (8, 96, 160)])
def test_tiles_are_few_even_and_hold_each_slot_once(backend, tile_tokens):
    ids = torch.repeat_interleave(torch.tensor(LOADS))[torch.randperm(sum(LOADS), **seeded(0))].to(DEVICE)
    routing = Routing(ids, torch.ones(len(ids), device=DEVICE), None, None, len(ids), 0, 0)
    order = sort_slots(routing, len(LOADS), 1, tile_tokens, backend.target)
    tiles, unit = order.tiles[: order.tile_count[0], :3].tolist(), min(tile_tokens, 32)
    assert order.tile_count[1:].tolist() == [len(ids), 0]
    for expert, load in enumerate(LOADS):
        members = [order.slot_of[start:][:count].tolist() for owner, start, count in tiles if owner == expert]
        assert sorted(slot for tile in members for slot in tile) == (ids == expert).nonzero()[:, 0].tolist()
        units = [-(-len(tile) // unit) for tile in members]
        assert len(units) == -(-load // tile_tokens)
        assert sum(units) == -(-load // unit)
        assert all(max(units) - 1 <= count <= tile_tokens // unit for count in units)
