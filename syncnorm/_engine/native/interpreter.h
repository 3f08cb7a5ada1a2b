// Runs a program: see ../program.py. It knows no norm, and needs no CUDA header.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <cstring>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <variant>

namespace syncnorm {

using at::Tensor;
using Address = uint64_t;

constexpr int kSlots = 28, kMostWords = 64;
enum Register : uint8_t { kTicket = kSlots - 4, kIdentity, kCounters, kPartials };
using Slots = std::array<Tensor, kSlots>;

inline py::handle item(py::handle tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

template <class T>
T field(py::handle tuple, int index) {
  return item(tuple, index).cast<T>();
}

// Python gives us C functions and GPU memory by their addresses.
template <class Pointer>
Pointer pointer_at(Address address) {
  return reinterpret_cast<Pointer>(address);  // NOLINT(performance-no-int-to-ptr)
}

// pybind's casts take a microsecond more when their code has left the processor's cache.
inline Address address_from(py::handle number) {
  const Address address = PyLong_AsUnsignedLongLong(number.ptr());
  if (address == Address(-1) && PyErr_Occurred()) throw py::error_already_set();
  return address;
}

// The result of a call of Python's C API.
inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline Address address_of(const Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<Address>(tensor.data_ptr()) : 0;
}

struct Form {
  explicit Form(py::handle form)
      : type(reinterpret_cast<THPDtype*>(item(form, 2).ptr())->scalar_type) {
    for (const py::handle size : field<py::tuple>(form, 0)) shape.push_back(size.cast<int64_t>());
    for (const py::handle step : field<py::tuple>(form, 1)) strides.push_back(step.cast<int64_t>());
    for (size_t dim = 0; dim < shape.size(); ++dim) extent += (shape[dim] - 1) * strides[dim];
  }

  bool describes(const Tensor& tensor) const {
    if (tensor.scalar_type() != type || !tensor.sizes().equals(shape)) return false;
    for (size_t dim = 0; dim < shape.size(); ++dim)
      if (shape[dim] != 1 && tensor.strides()[dim] != strides[dim]) return false;
    return true;
  }

  at::DimVector shape, strides;
  at::ScalarType type;
  int64_t extent = 1;  // The elements from its first to its last.
};

struct Alloc {
  int slot;
  Form form;
};
struct Scratch {
  int64_t bytes;
};
struct Launch {
  Address function;
  unsigned threads, shared_bytes;
  bool is_early;
  std::array<unsigned, 2> grid;
  std::string arguments, pointers;
};
struct AllReduce {
  int slot, direction;
};
struct CallPython {
  py::object function;
  std::vector<int> arguments;
};
using Op = std::variant<Alloc, Scratch, Launch, AllReduce, CallPython>;

// One device. Whatever is rare is left to the Python driver.
class Driver {
 public:
  Driver(py::object python, py::handle device, Address launch, Address is_capturing, Address stream)
      : device(reinterpret_cast<THPDevice*>(device.ptr())->device),
        python_(std::move(python)),
        launch_(pointer_at<decltype(launch_)>(launch)),
        is_capturing_(pointer_at<decltype(is_capturing_)>(is_capturing)),
        current_stream_(pointer_at<decltype(current_stream_)>(stream)),
        key_(this->device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        plain_keys_(c10::DispatchKeySet(key_) |
                    c10::getAutogradRelatedKeySetFromBackend(c10::toBackendComponent(key_)) |
                    c10::getAutocastRelatedKeySetFromBackend(c10::toBackendComponent(key_))) {}

  // Whether a kernel may read it as it is. Any other dispatch key gives its memory another meaning.
  bool is_plain(const Tensor& tensor, int64_t extent) const {
    if ((tensor.key_set() | plain_keys_) != plain_keys_ || tensor.device() != device) return false;
    if (!tensor.has_storage() || tensor._fw_grad(0).defined()) return false;
    const auto end = (tensor.storage_offset() + extent) * tensor.element_size();
    const c10::Storage& storage = tensor.storage();
    return !tensor.numel() || (storage.data() && static_cast<size_t>(end) <= storage.nbytes());
  }

  Tensor empty(const Form& form) const {
    c10::Allocator* allocator = device.is_cuda()  // The user may have plugged in another.
                                    ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                    : c10::GetAllocator(device.type());
    const c10::DispatchKeySet keys(key_);
    return at::detail::empty_strided_generic(form.shape, form.strides, allocator, keys, form.type);
  }

  Address torchs_stream() const {
    Address stream = 0;
    TORCH_CHECK(!current_stream_(device.index(), &stream), "syncnorm cannot find torch's stream");
    return stream;
  }

  Address stream() const {
    const Address stream = torchs_stream();
    if (stream != kPerThreadStream) return stream;
    const py::gil_scoped_acquire gil;
    return python_.attr("stream")().cast<Address>();
  }

  // Also true if CUDA cannot tell, as in a thread that has no context yet.
  bool may_be_capturing(Address stream) const {
    int is_capturing = 0;
    return stream && (is_capturing_(stream, &is_capturing) || is_capturing);
  }

  void scratch(Address stream, int64_t bytes, Slots& slots, Address* addresses) {
    Piece piece;
    if (!may_be_capturing(stream)) {
      const std::lock_guard lock(mutex_);
      piece = pieces_[stream];
    }
    if (bytes > piece.bytes) {
      const py::gil_scoped_acquire gil;
      const py::tuple found = python_.attr("scratch")(stream, bytes);
      const bool is_tensor = THPVariable_Check(item(found, 1).ptr());
      if (is_tensor) slots[kPartials] = field<Tensor>(found, 1);
      const Address partials = is_tensor ? address_of(slots[kPartials]) : field<Address>(found, 1);
      piece = {field<Address>(found, 0), partials, field<int64_t>(found, 2)};
      const std::lock_guard lock(mutex_);
      if (piece.bytes) pieces_[stream] = piece;
    }
    addresses[kCounters] = piece.counters;
    addresses[kPartials] = piece.partials;
  }

  void launch(const Launch& op, Address stream, void* arguments) const {
    const Config config{{op.grid[0], op.grid[1], 1},
                        {op.threads, 1, 1},
                        op.shared_bytes,
                        stream,
                        &kEarly,
                        op.is_early};
    const int status = launch_(&config, op.function, &arguments, nullptr);
    if (!status) return;
    {
      const py::gil_scoped_acquire gil;
      python_.attr("recover")(status);
    }
    const int again = launch_(&config, op.function, &arguments, nullptr);
    TORCH_CHECK(!again, "cuLaunchKernelEx failed with CUDA error ", again);
  }

  const c10::Device device;

 private:
  struct Attribute {  // CUlaunchAttribute.
    int64_t name;
    std::array<int64_t, 8> value;
  };
  struct Config {  // CUlaunchConfig.
    std::array<unsigned, 3> grid, block;
    unsigned shared_bytes;
    Address stream;
    const Attribute* attributes;
    unsigned attribute_count;
  };
  struct Piece {
    Address counters = 0, partials = 0;
    int64_t bytes = 0;
  };
  static constexpr Attribute kEarly{6, {1}};  // Programmatic stream serialisation.
  static constexpr Address kPerThreadStream = 2;

  py::object python_;
  int (*launch_)(const Config*, Address, void**, void**);
  int (*is_capturing_)(Address, int*);
  int (*current_stream_)(int32_t, Address*);
  c10::DispatchKey key_;
  c10::DispatchKeySet plain_keys_;
  std::mutex mutex_;
  std::unordered_map<Address, Piece> pieces_;  // By stream.
};

// One direction's use of the group. It is made with the GIL, and borrows the exchange.
struct Link {
  Link() = default;

  // `Exchange`, in ../../_distributed/exchange.py, explains what this reads.
  Link(py::handle given, Address identity, const Driver& driver) : identity(identity) {
    if (given.is_none()) return;
    exchange = given;
    static PyObject* const direct_name = PyUnicode_InternFromString("direct");
    static PyObject* const slot_name = PyUnicode_InternFromString("slot");
    const py::object direct = owned(PyObject_GetAttr(given.ptr(), direct_name));
    const Address stream = driver.torchs_stream();
    if (!direct.is_none() && !driver.may_be_capturing(stream)) ticket = usual_slot(direct, stream);
    if (!ticket) ticket = address_from(owned(PyObject_CallMethodNoArgs(given.ptr(), slot_name)));
    if (direct.is_none()) return;
    all_reduce = pointer_at<decltype(all_reduce)>(address_from(item(direct, 0)));
    communicator = address_from(owned(PyObject_CallNoArgs(item(direct, 1).ptr())));
  }

  // What `slot` gives outside a capture, without the time of a call. 0 if it has more to do.
  static Address usual_slot(py::handle direct, Address stream) {
    if (*pointer_at<const volatile uint64_t*>(address_from(item(direct, 3)))) return 0;
    PyObject* slot = PyDict_GetItem(item(direct, 2).ptr(), py::int_(stream).ptr());
    return slot ? address_from(slot) : 0;
  }

  py::handle exchange;
  Address identity = 0, ticket = 0, communicator = 0;  // Without a communicator, Python does it.
  int (*all_reduce)(Address, Address, size_t, int, int, Address, Address) = nullptr;
};

class Program {
 public:
  Program(std::shared_ptr<Driver> driver, const py::tuple& program, const py::tuple& guards)
      : results(field<std::vector<std::optional<int>>>(program, 1)),
        driver_(std::move(driver)),
        written_(field<std::vector<int>>(program, 2)),
        aligned_(field<std::vector<int>>(guards, 1)) {
    ops_.reserve(py::len(item(program, 0)));
    for (const py::handle op : item(program, 0)) ops_.push_back(read(op));
    forms_.reserve(py::len(item(guards, 0)));
    for (const py::handle form : item(guards, 0))
      forms_.push_back(form.is_none() ? std::nullopt : std::make_optional<Form>(form));
  }

  // The gate: whether the arguments are in form, and nothing watches this thread's ops.
  bool accepts(const Slots& slots) const {
    const c10::DispatchKeySet watchers = c10::impl::tls_local_dispatch_key_set().included_;
    if ((watchers | c10::default_included_set) != c10::default_included_set) return false;
    for (size_t slot = 0; slot < forms_.size(); ++slot) {
      const Tensor& tensor = slots[slot];
      const std::optional<Form>& form = forms_[slot];
      if (tensor.defined() != form.has_value()) return false;
      if (form && !(driver_->is_plain(tensor, form->extent) && form->describes(tensor)))
        return false;
    }
    const auto is_aligned = [&](int slot) { return address_of(slots[slot]) % 16 == 0; };
    return std::all_of(aligned_.begin(), aligned_.end(), is_aligned);
  }

  const Driver& driver() const { return *driver_; }

  // Without the GIL, as a launch waits while its stream is full, and the watchdog must get its
  // turn.
  void run(Slots& slots, const Link& link) const {
    State state{slots, {}, link, driver_->stream()};
    std::transform(slots.begin(), slots.end(), state.addresses.begin(), address_of);
    state.addresses[kTicket] = link.ticket;
    state.addresses[kIdentity] = link.identity;
    try {
      for (const Op& op : ops_) std::visit([&](const auto& each) { this->step(each, state); }, op);
    } catch (...) {
      const py::gil_scoped_acquire gil;
      if (link.exchange) link.exchange.attr("abandon")();
      throw;
    }
    for (const int slot : written_)
      if (slots[slot].defined() && !slots[slot].is_inference())
        torch::autograd::impl::bump_version(slots[slot]);
  }

  Tensor result(const Slots& slots, size_t index) const {
    const std::optional<int>& slot = results[index];
    return slot ? slots[*slot] : Tensor();
  }

  const std::vector<std::optional<int>> results;

 private:
  struct State {
    Slots& slots;
    std::array<Address, kSlots> addresses;
    const Link& link;
    Address stream;
  };

  static Op read(py::handle op) {
    const std::string_view name = Py_TYPE(op.ptr())->tp_name;
    if (name == "Alloc") return Alloc{field<int>(op, 0), Form(item(op, 1))};
    if (name == "Scratch") return Scratch{field<int64_t>(op, 0)};
    if (name == "AllReduce") return AllReduce{field<int>(op, 0), field<int>(op, 1)};
    if (name == "CallPython")
      return CallPython{field<py::object>(op, 0), field<std::vector<int>>(op, 1)};
    TORCH_CHECK(name == "Launch" && py::len(item(op, 2)) <= sizeof(Address) * kMostWords);
    const py::handle kernel = item(op, 0);
    return Launch{field<Address>(kernel, 0),
                  field<unsigned>(kernel, 1),
                  field<unsigned>(kernel, 2),
                  field<bool>(kernel, 3),
                  field<std::array<unsigned, 2>>(op, 1),
                  field<std::string>(op, 2),
                  field<std::string>(op, 3)};
  }

  void step(const Alloc& op, State& state) const {
    state.slots[op.slot] = driver_->empty(op.form);
    state.addresses[op.slot] = address_of(state.slots[op.slot]);
  }

  void step(const Scratch& op, State& state) const {
    driver_->scratch(state.stream, op.bytes, state.slots, state.addresses.data());
  }

  void step(const Launch& op, State& state) const {
    std::array<Address, kMostWords> words{};
    std::memcpy(words.data(), op.arguments.data(), op.arguments.size());
    for (size_t at = 0; at < op.pointers.size(); at += 2)
      words[op.pointers[at]] += state.addresses[op.pointers[at + 1]];
    driver_->launch(op, state.stream, words.data());
  }

  static void step(const AllReduce& op, State& state) {
    constexpr int kFloat64 = 8, kSum = 0;
    const Link& link = state.link;
    const Tensor& sums = state.slots[op.slot];
    if (link.communicator) {
      const Address at = state.addresses[op.slot];
      const int status =
          link.all_reduce(at, at, sums.numel(), kFloat64, kSum, link.communicator, state.stream);
      if (!status) return;
      const py::gil_scoped_acquire gil;
      link.exchange.attr("finish")(status);
    } else if (link.exchange) {
      const py::gil_scoped_acquire gil;
      link.exchange.attr("all_reduce")(sums, op.direction, link.identity);
    }
  }

  static void step(const CallPython& op, State& state) {
    const py::gil_scoped_acquire gil;
    py::list arguments;
    arguments.append(state.link.identity);
    for (const int slot : op.arguments) arguments.append(state.slots[slot]);
    op.function(*arguments);
  }

  std::shared_ptr<Driver> driver_;
  std::vector<Op> ops_;
  std::vector<int> written_, aligned_;
  std::vector<std::optional<Form>> forms_;
};

}  // namespace syncnorm
