// The compiler's own header would clash with the emulation beside this one.
#pragma once

#include "immintrin.h"
