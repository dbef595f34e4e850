// Makes the kernels take an x86 machine for an Arm one. It is included in front of them, and first
// includes the system's headers, which have to know the truth.
#pragma once

#include <Python.h>
#include <bits/stdc++.h>

#undef __SSE2__
#define __aarch64__ 1

// The kernels' Arm assembly only pauses, or keeps the compiler from reordering, so it is dropped.
#define asm
#define volatile(...)
