// Sampling, validation and cycle decomposition of permutations.
#pragma once

#include "core/arguments.h"
#include "core/mixup.h"

namespace rk {

// Replaces uniformly distributed 63-bit keys with their ranks. Ties are broken by index.
void replace_with_ranks(Context context, int64_t* sort_keys, int64_t count);

void check_fixed_params(const FixedMixupParams& fixed, int64_t sample_count);

void check_permutation(const int64_t* partner, int64_t count);

// Returns the cycles of the permutation, concatenated. Within a cycle, each sample is followed by
// its partner.
IntArray get_cycle_order(const int64_t* partner, int64_t count);

}  // namespace rk
