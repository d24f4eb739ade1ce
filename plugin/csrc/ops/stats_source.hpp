#pragma once

#include <functional>

#include "fp8comm/communicator.hpp"

namespace fp8comm::plugin {

Stats& operator+=(Stats& total, const Stats& part);

/// Enters a source of counts in the totals of this process, where its last reading outlives it.
/// Declare it after the members that `read` uses.
class Account {
 public:
  explicit Account(std::function<Stats()> read);
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account();

  /// The sum of every account there has been.
  static Stats totals();

 private:
  std::function<Stats()> read_;
};

}  // namespace fp8comm::plugin
