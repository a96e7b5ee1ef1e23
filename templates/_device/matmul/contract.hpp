// What each target's main loop supplies, in the folder of its name. `S` is a Shape.
#pragma once

#include "../dtypes.hpp"
#include "tiling.hpp"

namespace ws::matmul {

// Readers of activations that need quantising or do not, and of one wave's weights.
template <class S, dtypes::Dtype kDtype, class Quantizer>
class QuantizingReader;
template <class S, Layout kScaleLayout>
class CopyingReader;
template <class S, Layout kLayout, Cache kCache, int kRuns>
class WeightReader;

// The pipeline's LDS, and the loop over K. Constructing that starts the first loads.
template <class S>
struct Stages;
template <class S, class Activations, class Weights>
class MainLoop;
template <class S, class Activations, class Weights, class Order>
class ElasticLoop;  // Only on a target that has elastic tilings.

// A wave's part of the output tile, once the slices' accumulators are added up.
template <class S>
struct Totals;

}  // namespace ws::matmul
