#include "checkpoint/torch/zip.h"

#include <algorithm>

#include "checkpoint/torch/cursor.h"

namespace quire::checkpoint {
namespace {

constexpr uint64_t kMostMembers = 1 << 20;
constexpr size_t kEndBytes = 22, kLocatorBytes = 20;

struct Directory {
  uint64_t members, offset;
};

struct Member {
  std::string_view name;
  uint64_t size, offset;
};

Cursor cursor_at(std::string_view file, uint64_t offset) {
  Cursor cursor(file, "the zip archive");
  cursor.take(offset);
  return cursor;
}

void expect(Cursor& cursor, std::string_view signature, std::string_view record) {
  if (cursor.take(signature.size()) != signature) fail("its zip {} is damaged: download it again", record);
}

Directory find_directory(std::string_view file) {
  // Only a comment can follow the end record.
  const size_t earliest = file.size() - std::min(file.size(), kEndBytes + UINT16_MAX);
  const size_t found = file.substr(earliest).rfind("PK\5\6");
  if (found == std::string_view::npos) fail("it is cut short, before its zip directory: download it again");
  const size_t end = earliest + found;
  Cursor record = cursor_at(file, end + 10);
  Directory directory{};
  directory.members = record.read<uint16_t>();
  record.take(4);
  directory.offset = record.read<uint32_t>();
  record.take(record.read<uint16_t>());
  if (end < kLocatorBytes || !file.substr(end - kLocatorBytes).starts_with("PK\6\7")) return directory;

  record = cursor_at(file, cursor_at(file, end - kLocatorBytes + 8).read<uint64_t>());
  expect(record, "PK\6\6", "end record");
  record.take(28);
  directory.members = record.read<uint64_t>();
  record.take(8);
  directory.offset = record.read<uint64_t>();
  return directory;
}

// The field of 64-bit values, which holds those that a directory entry gives as all ones.
Cursor wide_values(std::string_view extra) {
  constexpr uint16_t kZip64 = 1;
  for (Cursor fields = cursor_at(extra, 0); fields.rest().size() >= 4;) {
    const auto id = fields.read<uint16_t>();
    const std::string_view field = fields.take(fields.read<uint16_t>());
    if (id == kZip64) return cursor_at(field, 0);
  }
  return cursor_at({}, 0);
}

Member read_entry(Cursor& entries) {
  expect(entries, "PK\1\2", "directory");
  entries.take(4);
  const auto flags = entries.read<uint16_t>(), method = entries.read<uint16_t>();
  entries.take(8);
  uint64_t stored_size = entries.read<uint32_t>(), size = entries.read<uint32_t>();
  const auto name_bytes = entries.read<uint16_t>(), extra_bytes = entries.read<uint16_t>();
  const auto comment_bytes = entries.read<uint16_t>();
  entries.take(8);
  uint64_t offset = entries.read<uint32_t>();
  const std::string_view name = entries.take(name_bytes);
  Cursor wide = wide_values(entries.take(extra_bytes));
  entries.take(comment_bytes);
  for (uint64_t* value : {&size, &stored_size, &offset}) {
    if (*value == UINT32_MAX) *value = wide.read<uint64_t>();
  }
  if (method != 0 || (flags & 1) != 0 || stored_size != size) {
    fail("its member {:?} is compressed or encrypted, which is not supported", name);
  }
  return {name, size, offset};
}

std::string_view contents(std::string_view file, const Member& member) {
  Cursor header = cursor_at(file, member.offset);
  expect(header, kZipStart, "header of a member");
  header.take(22);
  const auto name_bytes = header.read<uint16_t>(), extra_bytes = header.read<uint16_t>();
  if (header.take(name_bytes) != member.name) fail("its member {:?} is not where the directory says", member.name);
  header.take(extra_bytes);
  return header.take(member.size);
}

}  // namespace

std::map<std::string_view, std::string_view> read_zip(std::string_view file) {
  const Directory directory = find_directory(file);
  if (directory.members > kMostMembers) fail("it has {} members; the most is {}", directory.members, kMostMembers);
  Cursor entries = cursor_at(file, directory.offset);
  std::map<std::string_view, std::string_view> members;
  for (uint64_t i = 0; i < directory.members; ++i) {
    const Member member = read_entry(entries);
    const std::string_view bytes = contents(file.substr(0, directory.offset), member);
    if (!members.emplace(member.name, bytes).second) fail("it has the member {:?} twice", member.name);
  }
  return members;
}

}  // namespace quire::checkpoint
