// Included first in each source of a wheel. The linker binds a function to its newest version,
// which an older Linux lacks. These have an older one that serves as well.
#pragma once

#include <bits/c++config.h>

#if defined(__GLIBC__) && defined(__x86_64__)
__asm__(".symver exp,exp@GLIBC_2.2.5");
__asm__(".symver log,log@GLIBC_2.2.5");
// std::condition_variable::wait. The newer one differs only in letting a thread be cancelled.
__asm__(
    ".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");
// std::allocator calls the first, and the second throws the same exception.
__asm__(
    ".symver _ZSt28__throw_bad_array_new_lengthv,"
    "__cxa_throw_bad_array_new_length@CXXABI_1.3.8");
#endif
