#include "perf/sweep/flags.hpp"
#include "kernels/packing.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <limits>
#include <utility>

#include "fp8comm/error.hpp"
#include "perf/sweep/collective.hpp"
#include "src/runtime/names.hpp"
#include "src/runtime/parse_size.hpp"

namespace fp8comm::perf {
namespace {

/// The spellings that a flag takes. A value's first one is the one that is printed.
template <class T>
using Choices = std::vector<std::pair<std::string_view, T>>;

const Choices<std::optional<Transport>> kTransports = {{"auto", std::nullopt},
                                                       {"nccl", Transport::nccl},
                                                       {"mpi", Transport::mpi},
                                                       {"mpi-cuda", Transport::mpi_cuda}};
const Choices<Form> kForms = {{"both", Form::both},
                              {"quantize", Form::quantize},
                              {"dequantize", Form::dequantize},
                              {"bytes", Form::bytes}};
const Choices<std::vector<DType>> kDatatypes = {
    {"bfloat16", {DType::bf16}}, {"half", {DType::f16}},
    {"float", {DType::f32}},     {"all", {DType::bf16, DType::f16, DType::f32}},
    {"bf16", {DType::bf16}},     {"f16", {DType::f16}},
    {"f32", {DType::f32}}};
const Choices<DType> kFormats = {{"e4m3", DType::e4m3fn}, {"e5m2", DType::e5m2},
                                 {"e2m5", DType::e2m5},   {"e2m3", DType::e2m3},
                                 {"e2m1", DType::e2m1},   {"e4m3fn", DType::e4m3fn}};
constexpr std::array kOps = {"sum", "prod", "min", "max", "avg", "mulsum", "all"};

template <class T>
std::string_view spelling(const Choices<T>& choices, const T& value) {
  return std::ranges::find(choices, value, &Choices<T>::value_type::second)->first;
}

/// Declares flags whose errors all read alike. Each is read by a function of its text.
class Parser {
 public:
  explicit Parser(CLI::App& app) : app_(app) {}

  CLI::Option* size(const std::string& names, std::size_t& target, const std::string& preset,
                    const std::string& help) {
    return add(names, "SIZE", preset, help, [&target, names](const std::string& text) {
      target = detail::parse_size(text, label(names));
    });
  }

  CLI::Option* integer(const std::string& names, int& target, int least, const std::string& help) {
    return add(
        names, "N", std::to_string(target), help, [&target, names, least](const std::string& text) {
          const char* end = text.data() + text.size();
          const auto [stop, error] = std::from_chars(text.data(), end, target);
          if (error == std::errc() && stop == end && target >= least) return;
          refuse(
              names, text,
              fmt::format("a whole number from {} to {}", least, std::numeric_limits<int>::max()));
        });
  }

  /// The first choice is the default.
  template <class T>
  CLI::Option* choice(const std::string& names, T& target, const Choices<T>& choices,
                      const std::string& help) {
    return add(names, "NAME", std::string(choices.front().first), help + ": " + listed(choices),
               [&target, names, choices](const std::string& text) {
                 target = pick(names, choices, text);
               });
  }

  /// Takes several choices, with commas between them.
  template <class T>
  void list(const std::string& names, std::vector<T>& target, const Choices<T>& choices,
            const std::string& help) {
    add(names, "NAME,...", std::string(choices.front().first), help + ": " + listed(choices),
        [&target, names, choices](const std::string& text) {
          target.clear();
          for (std::size_t at = 0; at <= text.size();) {
            const std::size_t end = std::min(text.find(',', at), text.size());
            target.push_back(pick(names, choices, text.substr(at, end - at)));
            at = end + 1;
          }
        });
  }

 private:
  using Read = std::function<void(const std::string&)>;

  template <class T>
  static std::string listed(const Choices<T>& choices) {
    std::vector<std::string_view> spellings;
    for (const auto& entry : choices) spellings.push_back(entry.first);
    return fmt::format("{}", fmt::join(spellings, ", "));
  }

  template <class T>
  static T pick(const std::string& names, const Choices<T>& choices, const std::string& text) {
    const auto found = std::ranges::find(choices, text, &Choices<T>::value_type::first);
    if (found == choices.end()) refuse(names, text, listed(choices));
    return found->second;
  }

  /// "-b,--minbytes" becomes "-b (--minbytes)".
  static std::string label(const std::string& names) {
    const auto comma = names.find(',');
    if (comma == std::string::npos) return names;
    return fmt::format("{} ({})", names.substr(0, comma), names.substr(comma + 1));
  }

  [[noreturn]] static void refuse(const std::string& names, std::string_view text,
                                  std::string_view valid) {
    throw InvalidArgument(fmt::format("{} is '{}'; it takes {}", label(names), text, valid));
  }

  CLI::Option* add(const std::string& names, const std::string& type, const std::string& preset,
                   const std::string& help, const Read& read) {
    read(preset);
    return app_.add_option_function<std::string>(names, read, help)
        ->type_name(type)
        ->default_str(preset);
  }

  CLI::App& app_;
};

void check_sizes(const Flags& flags, bool step_given) {
  if (flags.min_bytes > flags.max_bytes) {
    throw InvalidArgument(fmt::format(
        "-b (--minbytes) is {} bytes; it takes at most -e (--maxbytes), which is {} bytes",
        flags.min_bytes, flags.max_bytes));
  }
  if (flags.step_bytes == 0) {
    throw InvalidArgument("-i (--stepbytes) is 0; it takes at least one byte");
  }
  if (step_given && flags.step_factor > 1) {
    throw InvalidArgument("-i (--stepbytes) and -f (--stepfactor) are both given; give only one");
  }
}

void check_form(const Flags& flags) {
  const Collective& collective = *flags.collective;
  if (std::ranges::count(collective.forms, flags.form) == 0) {
    std::vector<std::string_view> valid;
    for (const Form form : collective.forms) valid.push_back(name(form));
    throw InvalidArgument(fmt::format("--form is '{}'; {} takes {}", name(flags.form),
                                      collective.name, fmt::join(valid, ", ")));
  }
  if (flags.recipe.stochastic && flags.form != Form::both && flags.form != Form::quantize) {
    throw InvalidArgument(
        fmt::format("--stochastic is given, but {} in form '{}' quantizes nothing", collective.name,
                    name(flags.form)));
  }
}

/// No tensor holds packed codes, so every call with them casts at both ends.
void check_packed_format(const Flags& flags) {
  if (!detail::is_packed(flags.recipe.dtype) || (flags.form == Form::both && !flags.fp8_baseline))
    return;
  throw InvalidArgument(fmt::format(
      "--format is '{}', which exists only on the wire; use --form both and --baseline wide",
      name(flags.recipe.dtype)));
}

ReduceOp choose_op(const Flags& flags, std::string_view op) {
  const std::string_view collective = flags.collective->name;
  if (!flags.collective->reduces()) {
    if (!flags.fp8_baseline && !flags.against_all_to_all) return ReduceOp::sum;
    throw InvalidArgument(
        fmt::format("{} is for reductions, and {} is none",
                    flags.fp8_baseline ? "--baseline fp8" : "--against-all-to-all", collective));
  }
  if (flags.recipe.dtype == DType::e2m5 && (flags.fp8_baseline || flags.form == Form::bytes)) {
    throw InvalidArgument(
        fmt::format("--format is 'e2m5', which {} cannot reduce without scales; use --form both "
                    "and --baseline wide",
                    collective));
  }
  if (op == "sum" || op == "avg" || (flags.form == Form::bytes && (op == "min" || op == "max"))) {
    return detail::parse_reduce_op(op);
  }
  throw InvalidArgument(fmt::format(
      "-o (--op) is '{}'; {} takes sum or avg, and with --form bytes min or max", op, collective));
}

/// "a.json" becomes "a.all_reduce.json".
std::string with_name(std::filesystem::path path, std::string_view collective) {
  return path.replace_extension(fmt::format(".{}{}", collective, path.extension().string()));
}

}  // namespace

std::string_view name(Transport transport) { return spelling(kTransports, {transport}); }
std::string_view name(Form form) { return spelling(kForms, form); }
std::string_view nccl_name(DType dtype) { return spelling(kDatatypes, {dtype}); }

std::optional<std::size_t> Flags::next_size(std::size_t bytes) const {
  if (step_factor == 1) {
    return step_bytes > max_bytes - bytes ? std::nullopt : std::optional(bytes + step_bytes);
  }
  if (bytes > max_bytes / step_factor || max_bytes == 0) return std::nullopt;
  return std::max<std::size_t>(bytes * step_factor, 1);
}

std::size_t Flags::last_size() const {
  if (step_factor == 1) return max_bytes - (max_bytes - min_bytes) % step_bytes;
  std::size_t bytes = min_bytes;
  while (const auto next = next_size(bytes)) bytes = *next;
  return bytes;
}

std::vector<Flags> parse_flags(int argc, char** argv, int ranks) {
  Choices<const Collective*> known_collectives;
  for (const Collective& entry : collectives()) known_collectives.emplace_back(entry.name, &entry);
  Choices<Scaling> scalings;
  for (const Scaling scaling :
       {Scaling::block, Scaling::tensor, Scaling::row, Scaling::tile, Scaling::mx}) {
    scalings.emplace_back(fp8comm::name(scaling), scaling);
  }
  Choices<std::string_view> ops;
  for (const std::string_view op : kOps) ops.emplace_back(op, op);

  Flags flags;
  std::string_view op;
  std::vector<const Collective*> chosen;
  int ranks_per_node = 1;
  int gpus = 1;
  int timeout = 600;
  CLI::App app("Times an FP8 collective beside the unquantized one. Launch it with mpirun.",
               "fp8comm-perf");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.set_version_flag("--version", FP8COMM_VERSION);
  Parser parser(app);
  parser.size("-b,--minbytes", flags.min_bytes, "32M", "First size, unquantized, of all ranks");
  parser.size("-e,--maxbytes", flags.max_bytes, "32M", "Largest size");
  const auto* step = parser.size("-i,--stepbytes", flags.step_bytes, "1M", "Step between sizes");
  parser.integer("-f,--stepfactor", flags.step_factor, 1,
                 "Factor between sizes; 1 leaves it to -i");
  parser.integer("-n,--iters", flags.iterations, 1, "Timed calls at each size");
  parser.integer("-w,--warmup_iters", flags.warmups, 0, "Untimed calls, beyond the first");
  parser.integer("-c,--check", flags.checks, 0, "Calls whose output is checked");
  parser.choice("-d,--datatype", flags.dtypes, kDatatypes, "The unquantized type");
  parser.choice("-o,--op", op, ops,
                "Reductions take sum or avg, and as bytes min or max; other collectives ignore it");
  parser.integer("-r,--root", flags.root, 0, "Ignored by a collective that has none");
  parser.choice("-g,--ngpus", gpus, {{"1", 1}}, "GPUs a process; mpirun -np sets the ranks");
  parser.integer("-T,--timeout", timeout, 1, "Seconds that one step may take");
  app.add_option("-J,--output_file", flags.json_path, "Write the results as JSON")
      ->type_name("FILE");
  parser.list("--collective", chosen, known_collectives, "What to time");
  const auto* form = parser.choice("--form", flags.form, kForms, "The casts that a call includes");
  parser.choice("--scaling", flags.recipe.scaling, scalings, "Which elements share a scale");
  parser.choice("--format", flags.recipe.dtype, kFormats, "The type of the codes");
  app.add_flag("--pow2", flags.recipe.pow2, "Use powers of two as scales");
  app.add_flag("--stochastic", flags.recipe.stochastic, "Round by chance, with seed 0");
  parser.integer("--columns", flags.columns, 1, "Elements in a row of the tensor");
  parser.choice("--transport", flags.transport, kTransports, "What carries the bytes");
  app.add_flag("--peer", flags.peer_memory,
               "Run the FP8 side over peer memory, as FP8COMM_TRANSPORT=peer does");
  const auto* nodes =
      parser.integer("--ranks-per-node", ranks_per_node, 1, "Take each run of N ranks for a node")
          ->default_str("detected");
  parser.choice("--baseline", flags.fp8_baseline, {{"wide", false}, {"fp8", true}},
                "What a bare reduction sums");
  app.add_flag("--against-all-to-all", flags.against_all_to_all,
               "Also time a reduction's transfers as a bare all-to-all, with no sum");
  app.add_flag("--skip-in-place", flags.skip_in_place, "Run only out of place");
  app.add_flag("--overcommit", flags.overcommit, "Try sizes beyond the host's free memory");

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    flags.reply = app.help();
  } catch (const CLI::CallForVersion& version) {
    flags.reply = fmt::format("fp8comm-perf {}\n", version.what());
  } catch (const CLI::ParseError& error) {
    throw InvalidArgument(fmt::format("{}; --help lists the flags", error.what()));
  }
  check_sizes(flags, step->count() > 0);
  flags.timeout = std::chrono::seconds(timeout);
  if (nodes->count() > 0) flags.ranks_per_node = ranks_per_node;

  std::vector<Flags> sweeps;
  for (const Collective* collective : chosen) {
    Flags& sweep = sweeps.emplace_back(flags);
    sweep.collective = collective;
    if (form->count() == 0) sweep.form = collective->forms.front();
    check_form(sweep);
    check_packed_format(sweep);
    sweep.op = choose_op(sweep, op);
    if (collective->root == Collective::kRooted && sweep.root >= ranks) {
      throw InvalidArgument(
          fmt::format("-r (--root) is {}; it takes a rank from 0 to {}", sweep.root, ranks - 1));
    }
    if (chosen.size() > 1 && !flags.json_path.empty()) {
      sweep.json_path = with_name(flags.json_path, collective->name);
    }
  }
  return sweeps;
}

}  // namespace fp8comm::perf
