# A module that the program loads when a launcher has started it. It links nothing else of Plait's.
if(NOT PLAIT_MPI_PREFIX)
  return()
endif()
add_library(plait_mpi MODULE world.cc)
target_include_directories(plait_mpi PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_include_directories(plait_mpi SYSTEM PRIVATE "${PLAIT_MPI_PREFIX}/include")
target_link_libraries(plait_mpi PRIVATE "${PLAIT_MPI_PREFIX}/lib/libmpi.so")
# A RUNPATH gives way to LD_LIBRARY_PATH, so that a cluster's own Open MPI can take its place.
target_link_options(plait_mpi PRIVATE LINKER:--enable-new-dtags LINKER:--allow-shlib-undefined)
set_target_properties(plait_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
add_dependencies(plait plait_mpi)
