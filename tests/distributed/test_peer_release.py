"""When a rank frees its inbox. The ports are stand-ins, and one process plays both ranks."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from syncnorm._distributed import ballot, peer


@pytest.fixture
def new_ballots(monkeypatch):
    """Makes a ballot as each of its two ranks has it."""
    monkeypatch.setattr(ballot, "store_of", lambda group: group.store)
    monkeypatch.setattr(ballot.groups, "ranks", lambda _: [0, 1])
    monkeypatch.setattr(peer, "_CLOSING_SECONDS", 0.01)

    def make():
        store = mock.Mock(wraps=dist.HashStore())
        groups = [SimpleNamespace(store=store, rank=lambda rank=rank: rank) for rank in (0, 1)]
        with ThreadPoolExecutor(2) as pool:
            return [*pool.map(lambda group: ballot.Ballot(group, "exchange", 5, ""), groups)]

    return make


def release(mine):
    port = mock.Mock(**{"close.return_value": True})
    peer._release([port], mine)
    return port


def test_rank_without_an_inbox_keeps_none_waiting(new_ballots):
    mine, theirs = new_ballots()
    peer._release([], theirs)
    release(mine).free.assert_called_once()
    assert mine.store.num_keys() == 0


def test_inbox_is_freed_only_once_no_rank_maps_it(new_ballots):
    mine, theirs = new_ballots()
    release(mine).free.assert_not_called()
    release(theirs).free.assert_called_once()
