# _cuda_host: the real CUDA sources, launchers and bindings, compiled as host C++.
set(kernels ${CUDA_SOURCES} faults.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fsanitize=alignment)
add_native_module(_cuda_host ${PROJECT_SOURCE_DIR}/csrc/python/cuda_module.cpp grid.cpp ${kernels})
target_include_directories(_cuda_host BEFORE PRIVATE .)
target_include_directories(_cuda_host SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_cuda_host PRIVATE RK_ARCHITECTURES="host")
# nvcc lets a vector type alias its elements.
target_compile_options(_cuda_host PRIVATE -O1 -fno-strict-aliasing)
target_link_options(_cuda_host PRIVATE -Wl,--wrap=__assert_fail)
add_dependencies(test_modules _cuda_host)
