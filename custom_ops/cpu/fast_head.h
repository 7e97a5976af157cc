// The head's fast kernel: integer products in the forward pass, and a sampled gradient.
//
// The forward pass scores every class in 8 bits (16 where the processor has no 8-bit dot product)
// and keeps the logits in 16. It then scores again, in float32, each target and the few classes
// that hold a noticeable share of an example's softmax.
//
// The backward pass keeps an entry of the softmax's gradient with probability min(1, share / tau),
// and weighs it by the inverse. The sum's variance is then at most tau of the target's square,
// however many classes there are.
//
// Its results do not depend on the number of threads.
#pragma once

#include "cpu/margin_softmax.h"

namespace flowext {

// As `LogitsToKeep`, or 0 where the exact kernel must serve: if the inputs do not ask for this one,
// the processor has none, or the problem is too small, too large or too skewed for it.
int64_t FastLogitsToKeep(const HeadInputs& inputs);

// Both need the logits.
void FastForward(const HeadInputs& inputs, const HeadOutputs& outputs, int threads);
void FastBackward(const HeadInputs& inputs, const HeadBackwardArgs& args, int threads);

}  // namespace flowext
