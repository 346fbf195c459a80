quire_module(grammar USES text LIBRARIES deps_xgrammar)

# Operators new and delete pass through budget.cpp.
foreach(symbol _Znwm _ZdlPv _ZdlPvm)
  target_link_options(quire_grammar INTERFACE "$<HOST_LINK:LINKER:--wrap=${symbol}>")
endforeach()
