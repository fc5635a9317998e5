# Puts the upstream <dlpack/dlpack.h> on the include path. An isolated build uses the copy in
# apache-tvm-ffi, which is a small download. With --no-build-isolation, torch's copy also works.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(*(s.submodule_search_locations[0] for s in map(u.find_spec, ('tvm_ffi', 'torch')) if s), sep=';', end='')"
  OUTPUT_VARIABLE packages COMMAND_ERROR_IS_FATAL ANY)
find_file(header dlpack.h PATHS ${packages} PATH_SUFFIXES include/dlpack include/ATen
          NO_DEFAULT_PATH NO_CACHE)
if(NOT header)
  message(FATAL_ERROR "dlpack.h was not found: install torch or apache-tvm-ffi")
endif()
configure_file(${header} include/dlpack/dlpack.h COPYONLY)
include_directories(SYSTEM ${CMAKE_BINARY_DIR}/include)
