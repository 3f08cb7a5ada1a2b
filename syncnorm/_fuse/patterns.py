"""Folds the add, the activation and the pool that follow a norm into its call.

Any rank may run unfused at any step, and must still meet the others. So a norm never moves past
another norm or a collective. Nor does it move past the use of a parameter: in backward, that
would move it past the all-reduce of DDP's bucket.
"""

from contextlib import suppress
from typing import Any

from torch import fx

from .._batch_norm.activations import is_piecewise
from .._torch.dynamo import example, set_example
from . import nodes, report
from .folded import folded_node
from .forks import fork
from .nodes import LAYER, inputs_of, options_of
from .report import NOTHING_FOLLOWS, Outcome


class _LeaveError(Exception):
    """The reason to fuse no more."""


def fuse(graph: fx.Graph) -> list[Outcome]:
    """Takes time in proportion to the graph's size."""
    norms = [node for node in graph.nodes if _is_ours(node)]
    if not norms:
        return []
    rewriter = _Rewriter(graph)
    reasons = [rewriter.fuse(norm) for norm in norms]
    for norm in norms:
        fork(norm, rewriter.place)
    return [
        Outcome(
            norm.meta.pop(LAYER),
            (*report.taken(options_of(norm), inputs_of(norm).residual is not None), reason),
        )
        for norm, reason in zip(norms, reasons, strict=True)
    ]


def fuse_for_compiler(module: fx.GraphModule) -> None:
    """For the graph of the user's own torch.compile."""
    for part in module.modules():  # A checkpointed region has a graph of its own.
        if isinstance(part, fx.GraphModule):
            report.log(fuse(part.graph))
            part.recompile()


def _is_ours(node: Any) -> bool:
    return nodes.is_norm(node) and LAYER in node.meta


def _buffers_of(norm: fx.Node) -> set[Any]:
    return {*map(nodes.memory_of, inputs_of(norm).running)} - {None}


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.place: dict[fx.Node, int] = {node: i for i, node in enumerate(graph.nodes)}
        # Between two nodes with the same count, nothing writes, or nothing is unknown.
        self.writes_before: dict[fx.Node, int] = {}
        self.unknowns_before: dict[fx.Node, int] = {}
        self.last_write: dict[Any, int] = {}  # The place of the last op that changes a memory.
        self.running: set[Any] = set()  # The memories that norms change.
        writes = unknowns = 0
        for node in list(graph.nodes):
            self.writes_before[node], self.unknowns_before[node] = writes, unknowns
            if nodes.is_norm(node):
                self.running |= _buffers_of(node)
            if nodes.is_idle_dropout(node):
                self._absorb(node.args[0], node)
            elif nodes.may_write(node):
                writes += 1
                unknowns += not nodes.is_accepted(node)
                if (memory := nodes.overwritten_by(node)) is not None:
                    self.last_write[memory] = self.place[node]
                self._follow_in_place_result(node)

    def _follow_in_place_result(self, node: fx.Node) -> None:
        """After `x.relu_()`, later uses of x are uses of that node."""
        target = node.args[0] if nodes.is_add(node) or nodes.activation_of(node) else None
        if isinstance(target, fx.Node) and nodes.are_alike(target, node):
            target.replace_all_uses_with(node, lambda user: self.place[user] > self.place[node])

    def _absorb(self, node: Any, user: fx.Node) -> None:
        user.replace_all_uses_with(node)
        self.graph.erase_node(user)

    def fuse(self, norm: fx.Node) -> str | None:
        """Returns why the norm takes no activation, if it does not."""
        try:
            while options_of(norm).activation is None:
                if options_of(norm).inplace:
                    raise _LeaveError("it has inplace=True")
                user = self._only_user(norm)
                if nodes.is_add(user):
                    self._take_add(norm, user)
                else:
                    self._take_activation(norm, user)
        except _LeaveError as reason:
            return str(reason)
        with suppress(_LeaveError):
            self._take_what_follows(norm)
        return None

    def _take_what_follows(self, norm: fx.Node) -> None:
        """After the activation."""
        inputs, options = inputs_of(norm), options_of(norm)
        if options.inplace or inputs.residual is not None or inputs.mask is not None:
            return
        if nodes.is_add(user := self._only_user(norm)):
            self._take_add(norm, user)
            norm.update_arg(1, tuple(options._replace(adds_last=True)))
        elif (pool := nodes.pool_of(user)) and options.activation == "relu":
            if not nodes.is_channels_last(inputs.input):
                return
            norm.update_arg(1, tuple(options._replace(pool=(*pool,))))
            norm.target, norm.args = folded_node, (*norm.args, None)
            set_example(norm, example(user))
            self._absorb(norm, user)

    def _only_user(self, norm: fx.Node) -> fx.Node:
        for user in [user for user in norm.users if nodes.reads_only_shape(user)]:
            user.replace_input_with(norm, inputs_of(norm).input)
        if len(norm.users) > 1:
            raise _LeaveError("its output has a second use")
        user = next(iter(norm.users), norm)
        if user is norm or user.op == "output":
            raise _LeaveError(NOTHING_FOLLOWS)
        if self.unknowns_before[user] != self.unknowns_before[norm]:
            raise _LeaveError("an operation of unknown effect comes before its output is used")
        return user

    def _take_activation(self, norm: fx.Node, user: fx.Node) -> None:
        known = nodes.activation_of(user)
        if known is None or not nodes.are_alike(norm, user):
            raise _LeaveError(f"{nodes.name_of(user) or 'an op'} follows it, which is not fused")
        keeps_output = known[0] == "relu" or (known[0] == "leaky_relu" and nodes.may_write(user))
        is_changed = self.last_write.get(nodes.memory_of(user), 0) > self.place[user]
        if keeps_output and (is_changed or known[1] < 0):
            raise _LeaveError(f"autograd would refuse the {known[0]} that follows it")
        residual = inputs_of(norm).residual
        if residual is not None and not is_piecewise(known[0]):
            is_settled = nodes.is_private(residual) or nodes.is_kept_for_backward(residual)
            if not is_settled:
                raise _LeaveError(f"{known[0]} would keep a residual that may be changed later")
        options = options_of(norm)._replace(activation=known[0], negative_slope=known[1])
        norm.update_arg(1, tuple(options))
        self.writes_before[norm] += nodes.may_write(user)  # That write is now no one's concern.
        self._absorb(norm, user)

    def _take_add(self, norm: fx.Node, add: fx.Node) -> None:
        term: Any = add.args[add.args[0] is norm]
        if term is norm:
            raise _LeaveError("its output has a second use")
        if not (nodes.are_alike(norm, term) and nodes.are_alike(norm, add, in_layout=True)):
            raise _LeaveError("the add broadcasts, or changes the type or the layout")
        if nodes.is_parameter(term) or nodes.memory_of(term) in self.running:
            raise _LeaveError("it is added to a parameter or to running statistics")
        if term is add.args[0] and nodes.may_write(add) and not nodes.is_private(term):
            raise _LeaveError("the add writes over its other operand")
        taker = self._without_residual(norm)
        if inputs_of(taker).mask is not None or inputs_of(norm).mask is not None:
            raise _LeaveError("its mask would also hide the other term of the add")
        if nodes.needs_gradient(term) and not nodes.needs_gradient(*inputs_of(taker)[:3]):
            raise _LeaveError("it has no backward pass, and would get one from the add")
        if self.place[term] > self.place[taker] and taker is norm:
            self._move_down(norm, term)
        if self.place[term] > self.place[taker]:
            raise _LeaveError("it has a residual already")
        if self.writes_before[add] != self.writes_before[taker]:
            raise _LeaveError("the other term may be changed before the add")
        taker.update_arg(0, tuple(inputs_of(taker)._replace(residual=term)))
        taker.args = *taker.args, (term is add.args[0], nodes.may_write(add))
        taker.target = folded_node
        self._absorb(norm, add)

    def _without_residual(self, norm: fx.Node) -> fx.Node:
        """The norm, or if its residual is another that has none, that one: in a sum of three
        branches, such as RepVGG's, each then takes the one before."""
        while (residual := inputs_of(norm).residual) is not None:
            is_free = _is_ours(residual) and nodes.is_private(residual)
            if not is_free or options_of(residual).activation is not None:
                raise _LeaveError("it has a residual already")
            norm = residual
        return norm

    def _move_down(self, norm: fx.Node, term: fx.Node) -> None:
        between: Any = norm
        buffers = _buffers_of(norm)
        while between is not term:
            between = between.next
            if nodes.is_norm(between):
                raise _LeaveError("a later norm comes before its add")
            used = between.all_input_nodes
            reads_buffer = any(nodes.memory_of(each) in buffers for each in used)
            if nodes.may_write(between) or reads_buffer or any(map(nodes.is_parameter, used)):
                raise _LeaveError("it cannot wait for the other term of its add")
        term.append(norm)
        self.place[norm] = self.place[term]
