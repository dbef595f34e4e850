// CMakeLists.txt runs this to learn which builds the processor can run. It prints a CMake list.
#include <cstdio>

#include "instruction_sets.h"

int main() {
  for (const char* name : STOKER_MODULE::instruction_sets()) {
    std::printf("%s;", name);
  }
}
