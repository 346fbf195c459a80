# The libraries that scripts/fetch_deps.py fetched. Only glibc and OpenSSL may be linked as shared libraries, so
# archives are named by their files.

if(NOT EXISTS "${QUIRE_DEPS}/pins.txt")
  message(FATAL_ERROR "${QUIRE_DEPS} holds no libraries: run scripts/setup first")
endif()
find_package(Threads REQUIRED)

# Boost, CLI11, fmt, Highway, nlohmann JSON, spdlog and xxHash, all used as headers.
add_library(deps_headers INTERFACE)
target_include_directories(deps_headers SYSTEM INTERFACE "${QUIRE_DEPS}/conda/include")
target_compile_definitions(deps_headers INTERFACE SPDLOG_FMT_EXTERNAL XXH_INLINE_ALL)
target_link_libraries(deps_headers INTERFACE Threads::Threads)

add_library(deps_pcre2 INTERFACE)
target_compile_definitions(deps_pcre2 INTERFACE PCRE2_STATIC PCRE2_CODE_UNIT_WIDTH=8)
target_link_libraries(deps_pcre2 INTERFACE "${QUIRE_DEPS}/conda/lib/libpcre2-8.a")

add_library(deps_yaml INTERFACE)
target_compile_definitions(deps_yaml INTERFACE YAML_CPP_STATIC_DEFINE)
target_link_libraries(deps_yaml INTERFACE "${QUIRE_DEPS}/conda/lib/libyaml-cpp.a")

# The system's OpenSSL, so that it has the system's certificates and security updates.
find_library(QUIRE_SSL NAMES libssl.so.3 REQUIRED)
find_library(QUIRE_CRYPTO NAMES libcrypto.so.3 REQUIRED)
add_library(deps_openssl INTERFACE)
target_link_libraries(deps_openssl INTERFACE "${QUIRE_SSL}" "${QUIRE_CRYPTO}")

if(QUIRE_TESTS)
  set(gtest "${QUIRE_DEPS}/xgrammar/3rdparty/googletest/googletest")
  add_library(deps_gtest STATIC "${gtest}/src/gtest-all.cc" "${gtest}/src/gtest_main.cc")
  target_include_directories(deps_gtest SYSTEM PUBLIC "${gtest}/include" PRIVATE "${gtest}")
  target_compile_options(deps_gtest PRIVATE -O0)
  target_link_libraries(deps_gtest PUBLIC Threads::Threads)
endif()
