# The part that every build has: it loads the module, and lends it Plait's own symbols.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(plait_xpu STATIC ${sources})
plait_link(plait_xpu PUBLIC ops)
target_link_libraries(plait_xpu PRIVATE ${CMAKE_DL_LIBS})
target_link_options(plait_xpu INTERFACE "LINKER:--export-dynamic-symbol=_Z*5plait*")

if(PLAIT_SYCL_PREFIX)
  add_subdirectory(sycl)
  add_dependencies(plait_xpu plait_xpu_module)
endif()
