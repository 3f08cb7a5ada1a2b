"""When a rank frees its inbox. The ports are stand-ins, and one process plays both ranks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from syncnorm._exchange import ballot, peer


@pytest.fixture
def new_group(monkeypatch):
    """Makes a group as each of its two ranks sees it."""
    monkeypatch.setattr(ballot, "store_of", lambda group: group.store)
    monkeypatch.setattr(ballot, "timeout_of", lambda _: 5)
    monkeypatch.setattr(ballot.groups, "ranks", lambda _: [0, 1])
    monkeypatch.setattr(peer, "_CLOSING_SECONDS", 0.01)
    monkeypatch.setattr(peer, "_released", [])

    def make():
        store = mock.Mock(wraps=dist.HashStore())
        return [SimpleNamespace(store=store, rank=lambda rank=rank: rank) for rank in (0, 1)]

    return make


def release(group):
    port = mock.Mock(**{"close.return_value": True})
    peer._release([port], peer.Ballot(group))
    return port


def test_rank_that_wants_another_exchange_holds_no_inbox(new_group):
    mine, theirs = new_group()
    peer.decline(theirs, "nccl")
    release(mine).free.assert_called_once()


def test_inbox_that_is_still_mapped_is_kept_and_delays_no_later_one(new_group):
    (old, slow), (new, quick) = new_group(), new_group()
    kept = release(old)
    old.store.reset_mock()
    peer.Ballot(quick).post("closed", True)
    release(new).free.assert_called_once()
    kept.free.assert_not_called()
    old.store.wait.assert_not_called()

    peer.Ballot(slow).post("closed", True)
    peer._free_what_is_closed(0)
    kept.free.assert_called_once()
