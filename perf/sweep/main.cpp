#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <vector>

#include "perf/sweep/collective.hpp"
#include "perf/sweep/job.hpp"
#include "perf/sweep/measure.hpp"
#include "perf/sweep/report.hpp"

namespace fp8comm::perf {
namespace {

void print(const Job& job, const std::string& text) {
  if (job.rank() != 0) return;
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

void write_json(const Job& job, const Flags& flags, std::ios::openmode mode,
                const std::string& text) {
  if (flags.json_path.empty()) return;
  job.run_local(fmt::format("-J (--output_file) is '{}'", flags.json_path), [&] {
    if (job.rank() != 0 || std::ofstream(flags.json_path, mode) << text << std::flush) return;
    throw std::system_error(errno, std::generic_category(), "cannot write there");
  });
}

void require_memory(const Site& site, const Flags& flags) {
  const Job& job = site.job();
  job.run_local(fmt::format("-e (--maxbytes) is {}", format_bytes(flags.max_bytes)), [&] {
    for (const DType dtype : flags.dtypes) {
      const Point largest = Point::nearest(flags.last_size(), dtype, job.size(), flags.columns);
      site.require(flags.collective->family->footprint(flags, largest), flags.overcommit);
    }
  });
}

Row run_point(const Site& site, const Flags& flags, const Point& point) {
  const std::string context = fmt::format("at size {}", format_bytes(point.bytes()));
  std::unique_ptr<Trial> trial;
  site.job().run_local(context,
                       [&] { trial = flags.collective->family->prepare(site, flags, point); });
  Row row;
  site.job().run_collective(context, [&] { row = measure(site, flags, point, *trial); });
  return row;
}

std::vector<Row> sweep(const Site& site, const Flags& flags) {
  std::vector<Row> rows;
  for (const DType dtype : flags.dtypes) {
    std::size_t previous = 0;
    for (std::optional bytes = flags.min_bytes; bytes; bytes = flags.next_size(*bytes)) {
      const Point point = Point::nearest(*bytes, dtype, site.job().size(), flags.columns);
      if (point.bytes() == previous) continue;
      previous = point.bytes();
      rows.push_back(run_point(site, flags, point));
      print(site.job(), table_row(flags, rows.back()));
    }
  }
  return rows;
}

void run(Job& job, int argc, char** argv) {
  std::vector<Flags> sweeps;
  job.run_local("", [&] { sweeps = parse_flags(argc, argv, job.size()); });
  const Flags& common = sweeps.front();
  if (!common.reply.empty()) {
    print(job, common.reply);
    return;
  }
  job.watch(common.timeout);
  const Site site(job, common);
  for (const Flags& flags : sweeps) {
    require_memory(site, flags);
    // A bad path must not cost a sweep, nor a failed sweep the results that the file holds.
    write_json(job, flags, std::ios::app, "");
  }

  std::uint64_t wrong = 0;
  for (const Flags& flags : sweeps) {
    print(job, table_header(flags, site.environment()));
    const std::vector<Row> rows = sweep(site, flags);
    print(job, table_footer(flags, site.environment(), rows));
    write_json(job, flags, std::ios::trunc, to_json(flags, site.environment(), rows));
    wrong += total_wrong(rows).value_or(0);
  }
  job.run_local("", [&] {
    if (wrong > 0) throw std::runtime_error(fmt::format("{} element(s) were wrong", wrong));
  });
}

}  // namespace
}  // namespace fp8comm::perf

int main(int argc, char** argv) {
  fp8comm::perf::Job job(argc, argv);
  try {
    fp8comm::perf::run(job, argc, argv);
  } catch (const fp8comm::perf::Reported&) {
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
