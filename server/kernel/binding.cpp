// The module tokend.text.backends.kernel._native. No other file of the kernel knows about Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ids_json.h"
#include "kernel.h"

namespace py = pybind11;
using namespace tokend;

namespace {

// Less input than this takes microseconds, while taking the GIL back from a busy thread takes milliseconds.
constexpr size_t kReleaseGilFromBytes = 8 << 10, kReleaseGilFromIdBytes = 256 << 10;

Text view(py::handle bytes) {
  if (!PyBytes_Check(bytes.ptr())) throw py::type_error("the kernel takes bytes");
  return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

Config to_config(py::handle from) {
  auto read = [](py::handle object, const char* name, auto& field) {
    field = object.attr(name).cast<std::remove_reference_t<decltype(field)>>();
  };
  Config config;
  for (py::handle token : from.attr("added_tokens")) {
    AddedToken& added = config.added_tokens.emplace_back();
    read(token, "id", added.id);
    read(token, "content", added.text);
    read(token, "special", added.special);
    read(token, "normalized", added.normalized);
    read(token, "lstrip", added.lstrip);
    read(token, "rstrip", added.rstrip);
    read(token, "single_word", added.single_word);
  }
  read(from, "nfc", config.nfc);
  read(from, "ignore_merges", config.ignore_merges);
  read(from, "normalizer_replaces", config.normalizer_replaces);
  read(from, "split_at_spaces", config.split_at_spaces);
  read(from, "unk_token", config.unk_token);
  read(from, "byte_fallback", config.byte_fallback);
  read(from, "fuse_unk", config.fuse_unk);
  read(from, "prefix_ids", config.prefix_ids);
  read(from, "suffix_ids", config.suffix_ids);
  read(from, "decode_bytes", config.decode_bytes);
  read(from, "strip_spaces", config.strip_spaces);
  const std::unordered_map<std::string, Prepend> prepends = {{"never", Prepend::kNever},
                                                             {"normalizer", Prepend::kNormalizer},
                                                             {"first", Prepend::kFirstSegment},
                                                             {"always", Prepend::kEverySegment}};
  config.prepend = prepends.at(from.attr("prepend").cast<std::string>());
  const std::unordered_map<std::string, Pattern> patterns = {
      {"GPT-2", Pattern::kGpt2},    {"SmolLM2", Pattern::kDigitsThenGpt2}, {"Llama 3", Pattern::kLlama3},
      {"Qwen 2", Pattern::kQwen2},  {"Qwen 3.5", Pattern::kQwen35},        {"o200k", Pattern::kO200k},
      {"Tekken", Pattern::kTekken}, {"DeepSeek V3", Pattern::kDeepSeek3}};
  if (py::object name = from.attr("pattern"); !name.is_none())
    config.pattern = patterns.at(name.cast<std::string>());
  return config;
}

Simd to_simd(int level) {
  if (level < 0 || level > int(best_simd()))
    throw py::value_error("this processor lacks that instruction set");
  return Simd(level);
}

std::unique_ptr<Kernel> build(py::handle from, size_t cache_bytes, size_t merge_window, size_t chunk_bytes,
                              int simd) {
  Config config = to_config(from);
  py::buffer_info vocab = py::buffer(from.attr("vocab")).request(),
                  merges = py::buffer(from.attr("merges")).request();
  config.vocab = {static_cast<const char*>(vocab.ptr), size_t(vocab.size)};
  config.merges = {static_cast<const char*>(merges.ptr), size_t(merges.size)};
  py::gil_scoped_release released;
  return std::make_unique<Kernel>(config, Parameters{cache_bytes, merge_window, chunk_bytes, to_simd(simd)});
}

// Runs `convert(input, out)` over a batch, into one flat buffer and under one release of the GIL.
// Where it returns the position of an error, that item's result is `describe(input, position)`.
template <class Output>
py::list run_batch(py::handle batch, auto convert, auto describe) {
  struct Item {
    Text input;
    size_t end = 0, error = kNowhere;
  };
  // The tuple keeps the inputs alive, whatever another thread does to the caller's list.
  py::tuple inputs(py::reinterpret_borrow<py::object>(batch));
  std::vector<Item> items;
  items.reserve(inputs.size());
  size_t bytes = 0;
  for (py::handle input : inputs) bytes += items.emplace_back(Item{view(input)}).input.size();

  Buffer<Output> out;
  {
    std::optional<py::gil_scoped_release> released;
    if (bytes >= kReleaseGilFromBytes) released.emplace();
    // Enough for most text, so that the buffer seldom moves.
    out.room(2 * bytes / sizeof(Output) + std::min<size_t>(4 * bytes, 8 << 10));
    for (Item& item : items) item.error = convert(item.input, out), item.end = out.size();
  }

  py::list results(items.size());
  for (size_t i = 0, start = 0; i < items.size(); start = items[i++].end) {
    const Item& item = items[i];
    py::object result = item.error != kNowhere ? describe(item.input, item.error)
                                               : py::bytes(reinterpret_cast<const char*>(out.data() + start),
                                                           (item.end - start) * sizeof(Output));
    PyList_SET_ITEM(results.ptr(), i, result.release().ptr());
  }
  return results;
}

py::list encode(Kernel& kernel, py::handle texts, bool add_special, bool split_special, size_t threads,
                py::handle invalid_utf8) {
  EncodeOptions options{add_special, split_special, threads};
  return run_batch<Id>(
      texts, [&](Text text, Buffer<Id>& out) { return kernel.encode(text, options, out); },
      [&](Text, size_t position) { return invalid_utf8(position); });
}

py::list decode(const Kernel& kernel, py::handle sequences, bool skip_special, py::handle unknown_id) {
  return run_batch<char>(
      sequences,
      [&](Text ids, Buffer<char>& out) {
        if (ids.size() % sizeof(Id)) throw py::value_error("packed ids must be a multiple of 4 bytes");
        return kernel.decoder().decode(ids, skip_special, out);
      },
      [&](Text ids, size_t position) {
        return unknown_id(load<Id>(&ids[position * sizeof(Id)]), position, kernel.token_strings().size());
      });
}

std::optional<Text> token(const Kernel& kernel, int64_t id) {
  return kernel.token_strings().has(id) ? std::optional(kernel.token_strings()[id]) : std::nullopt;
}

py::bytes ids_to_json(py::handle ids, int level) {
  Simd simd = to_simd(level);
  Py_buffer buffer;
  if (PyObject_GetBuffer(ids.ptr(), &buffer, PyBUF_SIMPLE)) throw py::error_already_set();
  std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held(&buffer, PyBuffer_Release);
  Text packed(static_cast<const char*>(buffer.buf), buffer.len);
  if (packed.size() % sizeof(Id)) throw py::value_error("packed ids must be a multiple of 4 bytes");
  // Written in place and then shortened, which saves a copy.
  PyObject* json = PyBytes_FromStringAndSize(nullptr, IdsJson::room_for(packed.size() / sizeof(Id)));
  if (!json) throw py::error_already_set();
  char *start = PyBytes_AS_STRING(json), *end;
  {
    std::optional<py::gil_scoped_release> released;
    if (packed.size() >= kReleaseGilFromIdBytes) released.emplace();
    end = IdsJson::write(packed, start, simd);
  }
  if (_PyBytes_Resize(&json, end - start)) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(json);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const Parameters defaults;
  py::register_exception<Unsupported>(module, "Unsupported");
  py::class_<Kernel>(module, "Kernel")
      .def(py::init(&build), py::arg("config"), py::kw_only(), py::arg("cache_bytes") = defaults.cache_bytes,
           py::arg("merge_window") = defaults.merge_window, py::arg("chunk_bytes") = defaults.chunk_bytes,
           py::arg("simd") = int(defaults.simd))
      .def("encode", &encode)
      .def("decode", &decode)
      .def("token", &token)
      .def("drop_caches", &Kernel::drop_caches)
      .def_property_readonly("vocab_size",
                             [](const Kernel& kernel) { return kernel.token_strings().size(); });
  module.def("ids_to_json", &ids_to_json, py::arg("ids"), py::arg("simd") = int(defaults.simd));
  module.attr("BEST_SIMD") = int(defaults.simd);
}
