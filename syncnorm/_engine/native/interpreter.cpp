// A program and its backward ones as one node of autograd's graph: see `_Node` in ../autograd.py.
#include "interpreter.h"

#include <c10/util/hash.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <map>

namespace syncnorm {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// What `bind` has given to a function.
template <class Held>
const std::shared_ptr<Held>& held_by(py::handle capsule) {
  return *static_cast<std::shared_ptr<Held>*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

py::tuple flags(unsigned bits, int count) {
  py::tuple each(count);
  for (int index = 0; index < count; ++index) each[index] = bool(bits >> unsigned(index) & 1U);
  return each;
}

// Its Python objects are touched only with the GIL. It is owned by the plan.
struct Function {
  Function(const py::object& forward, const py::tuple& node)
      : owner(forward),
        forward(forward.cast<const Program&>()),
        name(field<std::string>(node, 0)),
        inputs(field<int>(node, 1)),
        differentiable(field<int>(node, 2)),
        outputs(field<int>(node, 3)),
        find_backward(field<py::object>(node, 4)),
        fallback(field<py::object>(node, 5)) {}

  // For dense gradients, or for those with the strides of these. Its gate still decides.
  const Program* backward(py::handle plan, unsigned needs, unsigned given,
                          const variable_list& gradients = {}) {
    size_t layout = gradients.size();
    for (const Tensor& each : gradients)
      if (each.defined() && each.layout() == at::kStrided && !each.is_nested())
        for (const int64_t stride : each.strides()) layout = c10::hash_combine(layout, stride);
    const std::tuple key(needs, given, layout);
    auto found = backwards.find(key);
    if (found == backwards.end()) {
      py::object made =
          find_backward(plan, flags(needs, inputs), flags(given, differentiable), gradients);
      const Program* program = made.is_none() ? nullptr : made.cast<const Program*>();
      found = backwards.insert({key, {std::move(made), program}}).first;
    }
    return found->second.second;
  }

  py::object owner;
  const Program& forward;
  std::string name;
  int inputs, differentiable, outputs;
  py::object find_backward, fallback;
  std::map<std::tuple<unsigned, unsigned, size_t>, std::pair<py::object, const Program*>> backwards;
};

struct Call {
  std::shared_ptr<Function> function;
  py::object plan, exchange;
  Address identity = 0;
};

struct Backward final : autograd::Node {
  Backward() = default;
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): taking the GIL throws only before pybind is set up.
  ~Backward() override {
    if (!Py_IsInitialized()) {
      static_cast<void>(call.release());  // NOLINT(bugprone-unused-return-value)
      return;
    }
    const py::gil_scoped_acquire gil;
    call.reset();
  }

  std::string name() const override { return call->function->name; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& each : saved) each.reset_data();
    kept.reset();
  }

  unsigned needs() const {
    unsigned bits = 0;
    for (size_t index = 0; index < num_outputs(); ++index)
      bits |= unsigned(next_edge(index).is_valid()) << index;
    return bits;
  }

  // Fills the slots with backward's arguments, and returns their number.
  size_t gather(const variable_list& incoming, Slots& slots) {
    const std::lock_guard lock(mutex_);
    size_t count = 0;
    for (const Tensor& gradient : incoming) slots[count++] = gradient;
    for (const autograd::SavedVariable& each : saved) slots[count++] = each.unpack(getptr());
    slots[count++] = kept;
    return count;
  }

  // The fallback, with all but the tensors bound. It needs the GIL.
  py::object fallback() const {
    const Function& function = *call->function;
    return py::module_::import("functools")
        .attr("partial")(function.fallback, call->plan, call->exchange, call->identity,
                         flags(needs(), function.inputs));
  }

  variable_list gradients_from(const py::sequence& results) const {
    variable_list gradients(num_outputs());
    for (size_t index = 0; index < gradients.size(); ++index)
      if (next_edge(index).is_valid() && !results[index].is_none())
        gradients[index] = results[index].cast<Tensor>();
    return gradients;
  }

  variable_list apply(variable_list&& incoming) override {
    Slots slots;
    const size_t count = gather(incoming, slots);
    unsigned given = 0;
    for (size_t index = 0; index < incoming.size(); ++index)
      given |= unsigned(incoming[index].defined()) << index;

    const Driver& driver = call->function->forward.driver();
    const c10::DeviceGuard device(driver.device);
    const Program* program = nullptr;
    Link link;
    {
      const py::gil_scoped_acquire gil;
      if (!at::GradMode::is_enabled())
        program = call->function->backward(call->plan, needs(), given);
      if (program && !program->accepts(slots)) {
        program = call->function->backward(call->plan, needs(), given, incoming);
        if (program && !program->accepts(slots)) program = nullptr;
      }
      if (!program)
        return gradients_from(fallback()(*py::cast(variable_list(&slots[0], &slots[count]))));
      link = Link(call->exchange, call->identity, driver);
    }
    program->run(slots, link);
    variable_list gradients(num_outputs());
    for (size_t index = 0; index < gradients.size(); ++index)
      gradients[index] = program->result(slots, index);
    return gradients;
  }

  // Compiled autograd records a call of the fallback, which it does not look into. Its graph then
  // keeps these objects alive, so their addresses cannot come to stand for others.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    for (size_t index = 0; index < saved.size(); ++index)
      args.collect(saved[index], bool(saved_outputs >> index & 1U));
    args.collect(kept);
    args.collect(reinterpret_cast<Address>(call->plan.ptr()));
    args.collect(reinterpret_cast<Address>(call->exchange.ptr()));
    args.collect(call->identity);
    args.collect(Address(needs()));
  }

  variable_list apply_with_saved(const variable_list& incoming,
                                 compiled::SwapSavedVariables& swap) override {
    swap.before(saved);
    swap.before(kept);
    Slots slots;
    const size_t count = gather(incoming, slots);
    const py::gil_scoped_acquire gil;
    const py::object record =
        py::module_::import("syncnorm._torch.autograd").attr("record_in_compiled_autograd");
    const py::handle compiler(swap.get_py_compiler());
    const variable_list arguments(&slots[0], &slots[count]);
    variable_list gradients =
        gradients_from(record(compiler, fallback(), arguments, num_outputs()));
    swap.after(saved);
    swap.after(kept);
    return gradients;
  }

  std::unique_ptr<Call> call;
  std::vector<autograd::SavedVariable> saved;
  unsigned saved_outputs = 0;  // A bit for each.
  Tensor kept;
};

// torch holds a node by an intrusive pointer, or before 2.12 by a shared one. That needs its
// deleter, which frees a long chain without recursion.
template <class Pointer = decltype(autograd::Edge::function), class Made = Backward>
Pointer new_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>)
    return std::shared_ptr<Made>(new Made(), [](Made* node) { deleteNode(node); });
  else
    return c10::make_intrusive<Made>();
}

int length_of(py::handle tensors) {
  TORCH_CHECK(PyTuple_Check(tensors.ptr()) && PyTuple_GET_SIZE(tensors.ptr()) <= kTicket);
  return int(PyTuple_GET_SIZE(tensors.ptr()));
}

// False if one of them is neither None nor a tensor of torch's own class.
bool unpack(py::handle tensors, Slots& slots, bool allow_subclass) {
  for (int slot = 0, count = length_of(tensors); slot < count; ++slot) {
    PyObject* each = item(tensors, slot).ptr();
    if (THPVariable_CheckExact(each) || (allow_subclass && THPVariable_Check(each)))
      slots[slot] = THPVariable_Unpack(each);
    else if (each != Py_None)
      return false;
  }
  return true;
}

using Results = c10::SmallVector<Tensor, kSlots / 2>;

Results first_results(const Program& program, const Slots& slots, size_t count) {
  Results results(count);
  for (size_t index = 0; index < count; ++index) results[index] = program.result(slots, index);
  return results;
}

py::object wrapped(const Tensor& tensor) { return owned(THPVariable_Wrap(tensor)); }

py::object wrapped(const Results& tensors) {
  py::tuple each(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index)
    PyTuple_SET_ITEM(each.ptr(), index, wrapped(tensors[index]).release().ptr());
  return std::move(each);
}

void run_unlocked(const Program& program, Slots& slots, py::handle exchange, Address identity) {
  const c10::DeviceGuard device(program.driver().device);
  const Link link(exchange, identity, program.driver());
  const py::gil_scoped_release unlocked;
  program.run(slots, link);
}

using Arguments = c10::ArrayRef<PyObject*>;

// The tensors, the exchange and the identity.
py::object run(py::handle self, Arguments arguments) {
  const Program& program = *held_by<Program>(self);
  Slots slots;
  TORCH_CHECK(unpack(arguments.at(0), slots, true), "a program's arguments must be tensors");
  run_unlocked(program, slots, arguments.at(1), address_from(arguments.at(2)));
  return wrapped(first_results(program, slots, program.results.size()));
}

// The same, but None if a guard fails.
py::object run_guarded(py::handle self, Arguments arguments) {
  Slots slots;
  const bool is_accepted =
      unpack(arguments.at(0), slots, false) && held_by<Program>(self)->accepts(slots);
  return is_accepted ? run(self, arguments) : py::none();
}

void tie_into_graph(std::unique_ptr<Call> call, const Slots& slots, const Results& results) {
  const auto pointer = new_node();
  Backward& node = static_cast<Backward&>(*pointer);
  node.call = std::move(call);
  const Function& function = *node.call->function;
  const Program& forward = function.forward;
  node.set_next_edges(autograd::collect_next_edges(at::TensorList(slots.data(), function.inputs)));
  for (int index = 0; index < function.differentiable; ++index)
    autograd::set_history(results[index], pointer);

  const auto outputs = forward.results.begin(), end = outputs + function.differentiable;
  const size_t last = forward.results.size() - 1;
  node.kept = forward.result(slots, last);
  node.saved.reserve(last - function.outputs);
  for (size_t index = function.outputs; index < last; ++index) {
    const Tensor tensor = forward.result(slots, index);
    const bool is_output =
        tensor.defined() && std::find(outputs, end, forward.results[index]) != end;
    node.saved_outputs |= unsigned(is_output) << node.saved.size();
    node.saved.emplace_back(tensor, is_output);
  }
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  autograd::fire_node_creation_hooks(pointer);
#endif
}

// The plan, and then as `run_guarded`. Every guard comes before any effect.
py::object call(py::handle self, Arguments arguments) {
  const std::shared_ptr<Function>& function = held_by<Function>(self);
  Slots slots;
  if (!unpack(arguments.at(1), slots, false) || !function->forward.accepts(slots))
    return py::none();
  const auto needs_gradient = [](const Tensor& each) {
    return each.defined() && each.requires_grad();
  };
  const auto others = slots.begin() + function->inputs;
  const bool has_backward =
      at::GradMode::is_enabled() && std::any_of(slots.begin(), others, needs_gradient);
  if (has_backward == function->find_backward.is_none()) return py::none();
  if (std::any_of(others, slots.end(), needs_gradient)) return py::none();

  const auto plan = py::reinterpret_borrow<py::object>(arguments.at(0));
  const auto exchange = py::reinterpret_borrow<py::object>(arguments.at(2));
  const Address identity = address_from(arguments.at(3));
  run_unlocked(function->forward, slots, exchange, identity);
  Results results = first_results(function->forward, slots, function->outputs);
  if (results.size() > 1 && results[1].is_same(results[0])) results[1] = results[0].tensor_data();
  if (has_backward)
    tie_into_graph(std::make_unique<Call>(Call{function, plan, exchange, identity}), slots,
                   results);
  return results.size() > 1 ? wrapped(results) : wrapped(results[0]);
}

// A hash of the tensors' forms, or None unless they are plain. Its lowest bits are no hash: they
// tell where this thread stands in autograd's work.
py::object fingerprint(py::handle /*self*/, Arguments arguments) {
  size_t hash = 0;
  const auto mix = [&](auto value) { hash = c10::hash_combine(hash * 1000003, size_t(value)); };
  for (int slot = 0, count = length_of(arguments.at(0)); slot < count; ++slot) {
    const py::handle each = item(arguments[0], slot);
    if (each.is_none()) continue;
    if (!THPVariable_CheckExact(each.ptr())) return py::none();
    const Tensor& tensor = THPVariable_Unpack(each.ptr());
    if (tensor.is_nested() || tensor.layout() != at::kStrided) return py::none();
    mix(slot), mix(tensor.scalar_type()), mix(tensor.get_device());
    for (const int64_t size : tensor.sizes()) mix(size);
    for (const int64_t stride : tensor.strides()) mix(stride);
  }
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  for (const bool flag : {state.get_grad_mode(), state.get_fw_grad_mode(),
                          state.get_inference_mode(), autograd::get_current_graph_task_id() != -1})
    hash = hash << 1U | size_t(flag);
  return py::int_(hash);
}

template <auto function>
PyObject* entry(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  return function(self, Arguments(arguments, count)).release().ptr();
  END_HANDLE_TH_ERRORS
}

// A plain function of Python's that keeps `held`. A call through pybind takes microseconds more.
template <auto function, class Held = void>
py::object bind(std::shared_ptr<Held> held = nullptr) {
  static PyMethodDef method{"interpreter", pointer_at<PyCFunction>(Address(&entry<function>)),
                            METH_FASTCALL, nullptr};
  using Pointer = std::shared_ptr<Held>;
  const py::capsule capsule(new Pointer(std::move(held)),
                            [](void* at) { delete static_cast<Pointer*>(at); });
  return owned(PyCFunction_New(&method, capsule.ptr()));
}

}  // namespace
}  // namespace syncnorm

PYBIND11_MODULE(syncnorm_interpreter, module) {
  using namespace syncnorm;
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver", py::module_local())
      .def(py::init<py::object, py::handle, Address, Address, Address>());
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init<std::shared_ptr<Driver>, const py::tuple&, const py::tuple&>())
      .def("runner", &bind<run, Program>)
      .def("guarded_runner", &bind<run_guarded, Program>)
      .def("function", [](const py::object& forward, const py::tuple& node) {
        return bind<call>(std::make_shared<Function>(forward, node));
      });
  module.attr("fingerprint") = bind<fingerprint>();
}
