// The NCCL communicators of a link, worked out without NCCL.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "src/transport/nccl_subgroups.hpp"

namespace fp8comm::test {
namespace {

using detail::Level;
using detail::NcclSubgroup;
using detail::PeerBuffer;

/// The members of the link are the even ranks, so that a rank is not its own place.
std::vector<NcclSubgroup> subgroups_of(int place, int size, Level level = Level::node) {
  detail::LinkRanks link;
  for (int other = 0; other < size; ++other) {
    link.members.push_back(2 * other);
    if (other != place) link.peers.push_back(2 * other);
  }
  return detail::nccl_subgroups(level, link, 2 * place);
}

TEST(LocalSubgroups, NcclTakesAGibibyteAtMostForAllLinks) {
  std::size_t among_nodes = 0;
  for (const Level level : {Level::network, Level::network_gathers}) {
    for (const NcclSubgroup& subgroup : subgroups_of(0, 128, level))
      among_nodes += std::size_t{4} * subgroup.channels.most;
  }
  for (int size = 1; size <= 72; ++size) {
    for (int place = 0; place < size; ++place) {
      std::size_t mebibytes = among_nodes;
      int channels = 0;
      for (const NcclSubgroup& subgroup : subgroups_of(place, size)) {
        mebibytes += 12 * subgroup.ranks.peers.size() * subgroup.channels.most;
        channels += subgroup.channels.least;
      }
      EXPECT_LE(mebibytes, 1024) << size << " ranks a node";
      EXPECT_TRUE(size == 1 || size > 8 || channels >= 16) << size << " ranks must fill NVLink";
    }
  }
}

TEST(LocalSubgroups, ItsMembersAgreeOnEach) {
  for (int size = 2; size <= 24; ++size) {
    for (int place = 0; place < size; ++place) {
      const std::vector<NcclSubgroup> own = subgroups_of(place, size);
      for (std::size_t index = 0; index < own.size(); ++index) {
        for (const int peer : own[index].ranks.peers) {
          const NcclSubgroup theirs = subgroups_of(peer / 2, size).at(index);
          EXPECT_EQ(theirs.ranks.members, own[index].ranks.members);
          EXPECT_EQ(theirs.channels.most, own[index].channels.most);
        }
      }
    }
  }
}

TEST(LocalSubgroups, EveryByteArrivesAndEightRanksLoadTheirSubgroupsAlike) {
  for (const int size : {4, 6, 7, 8, 13}) {
    for (const std::size_t bytes : {1, 16, 50, 4800}) {
      SCOPED_TRACE(testing::Message() << size << " ranks, " << bytes << " bytes");
      // By subgroup, sender and receiver.
      std::map<std::tuple<std::size_t, int, int>, PeerBuffer> sent;
      std::map<std::tuple<std::size_t, int, int>, PeerBuffer> received;
      std::vector<unsigned char> from(bytes * size * size);
      std::iota(from.begin(), from.end(), 1);
      std::vector<unsigned char> to(from.size());
      const auto message = [&](std::vector<unsigned char>& memory, int sender, int receiver) {
        return reinterpret_cast<std::byte*>(&memory[(sender * size + receiver) * bytes]);
      };
      for (int place = 0; place < size; ++place) {
        std::fill_n(message(from, place, place), bytes, std::byte{});
        std::vector<PeerBuffer> sends;
        std::vector<PeerBuffer> receives;
        for (int other = 0; other < size; ++other) {
          if (other == place) continue;
          sends.push_back({message(from, place, other), bytes, 2 * other});
          receives.push_back({message(to, other, place), bytes, 2 * other});
        }
        const std::vector<NcclSubgroup> subgroups = subgroups_of(place, size);
        int open = 0;
        const auto note = [&](std::size_t index, const detail::Call& call, auto out, auto in) {
          std::size_t load = 0;
          for (const PeerBuffer& part : out) {
            EXPECT_EQ(std::ranges::count(subgroups[index].ranks.peers, part.peer), 1);
            sent[{index, 2 * place, part.peer}] = part;
            load += part.bytes;
          }
          for (const PeerBuffer& part : in) received[{index, part.peer, 2 * place}] = part;
          EXPECT_TRUE(size != 8 || bytes != 4800 || load == 7 * bytes / 3) << load;
          EXPECT_EQ(call.overlap, subgroups.size() > 1);
          open += call.overlap ? 1 : 0;
          return call.overlap ? detail::Join([&] { --open; }) : detail::Join();
        };
        EXPECT_FALSE(detail::transfer_by_subgroups(subgroups, {}, sends, receives, note));
        EXPECT_EQ(open, 0) << "a call that does not overlap has joined all its transfers";
      }
      ASSERT_EQ(sent.size(), received.size());
      for (const auto& [way, part] : sent) {
        ASSERT_EQ(received.at(way).bytes, part.bytes);
        std::copy_n(part.data, part.bytes, received.at(way).data);
      }
      EXPECT_EQ(to, from);
    }
  }
}

}  // namespace
}  // namespace fp8comm::test
