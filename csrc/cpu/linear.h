// K linear layers that skip their input's zeros, with the activation ahead of them fused in.
#pragma once

#include "cpu/tile_products.h"

namespace moefast::MOEFAST_TARGET {

// Rows in equal blocks, and each expert's blocks in as few parts as keep all threads busy.
struct Partition {
  int64_t parts, blocks_per_part;
  Blocks blocks;

  Partition(int64_t experts, int64_t rows, int threads) {
    parts = std::min(threads / std::gcd<int64_t>(experts, threads), rows / kWord + 1);
    blocks_per_part = rows / (parts * kBlockRows) + 1;
    blocks = {experts, rows, round_up(rows / (parts * blocks_per_part) + 1, kDenseRows)};
  }

  int64_t tasks() const { return blocks.experts * parts; }

  // Calls body(id, block, next) for a task's blocks in turn. The last one's `next` is empty.
  template <class Body>
  void for_blocks(int64_t task, Body body) const {
    const int64_t base = task / parts * blocks.per_expert();
    const int64_t first = base + task % parts * blocks_per_part;
    const int64_t end = std::min(first + blocks_per_part, base + blocks.per_expert());
    for (int64_t id = first; id < end; ++id)
      body(id, blocks[id], id + 1 < end ? blocks[id + 1] : Block{});
  }
};

template <class T>
void prefetch_rows(Prefetcher& ahead, Array<T> array, Block block) {
  if (array) ahead.add(array.row(block.expert, block.begin), block.size() * array.shape[2]);
}

// Each thread's current block of input rows, activated, with their zero patterns.
class InputBlocks {
 public:
  InputBlocks(In x, const Activation* activation, int threads)
      : width(x.shape[2]),
        words(ceil_div(width, kWord)),
        stride((ceil_div(width, kLine) | 1) *
               kLine),  // an odd number of cache lines spreads a column
        x_(x),
        activation_(activation),
        values_(threads, kBlockRows * stride),
        bits_(threads, words * kBlockRows) {}

  void read(Block block, int thread) const {
    std::fill_n(bits_[thread], words * kBlockRows, 0);
    for (int64_t r = 0; r < block.size(); ++r) {
      float* values = row(thread, r);
      uint64_t* pattern = bits_[thread] + r;
      if (activation_) {
        activation_->forward(block.expert, block.begin + r, values, pattern, kBlockRows);
        continue;
      }
      const float* x = x_.row(block.expert, block.begin + r);
      for (int64_t first = 0; first < width; first += kWord, pattern += kBlockRows) {
        uint64_t nonzero = 0;
        for_vectors(std::min(kWord, width - first), [=, &nonzero](auto at) {
          const Vec value = at.get(x + first);
          at.set(values + first, value);
          nonzero |= nonzero_bits(value) << at.column;
        });
        *pattern = nonzero;
      }
    }
  }

  float* row(int thread, int64_t r) const { return values_[thread] + r * stride; }
  uint64_t* bits(int thread, int64_t word) const { return bits_[thread] + word * kBlockRows; }

  const int64_t width, words, stride;

 private:
  In x_;
  const Activation* activation_;
  Scratch<float> values_;
  Scratch<uint64_t> bits_;
};

// Weights [K, out, in], transposed and stored tile by tile. An expert that one task has to itself
// is packed by that task, into a buffer that stays in its thread's cache.
class PackedWeights {
 public:
  PackedWeights(In weight, Tiling tiling, const Partition& partition, int threads)
      : weight_(weight),
        tiling_(tiling),
        shared_(partition.parts > 1),
        data_(shared_ ? weight.shape[0] : threads, weight.shape[2] * tiling.padded()) {
    parallel_for(shared_ ? weight.shape[0] * tiling.count : 0, threads, [&](int64_t task, int) {
      pack(task / tiling.count, task % tiling.count, data_[task / tiling.count]);
    });
  }

  const float* for_task(int64_t k, int thread) const {
    if (shared_) return data_[k];
    for (int64_t t = 0; weight_ && t < tiling_.count; ++t) pack(k, t, data_[thread]);
    return data_[thread];
  }

 private:
  void pack(int64_t k, int64_t t, float* expert) const {
    const int64_t depth = weight_.shape[2], stride = tiling_.stride(t);
    float* packed = expert + tiling_.offset(t, 0, depth);
    for (int64_t i = 0; tiling_.columns(t) < stride && i < depth; ++i) {
      store(packed + (i + 1) * stride - kLanes, Vec{});
    }
    transpose(weight_.row(k, tiling_.begin(t)), depth, tiling_.columns(t), depth, packed, stride);
  }

  In weight_;
  Tiling tiling_;
  bool shared_;
  Scratch<float> data_;
};

// out = activation(x) weight^T + bias if `rectify`, else x weight^T + bias.
inline void linear(In x, In mean, In rstd, In gain, In shift, Seed seed, double dropout,
                   bool /*batch_stats*/, Index /*count*/, bool rectify, In weight, In bias,
                   Out out) {
  const int64_t experts = out.shape[0], rows = out.shape[1];
  const Tiling tiling(out.shape[2]);
  const int threads = threads_for(experts * (rows + kLanes) * x.shape[2] * tiling.vectors);
  const Activation activation(x, mean, rstd, gain, shift, seed, dropout);
  const InputBlocks input(x, rectify ? &activation : nullptr, threads);
  const Scratch<float> tile_sums(threads, kBlockRows * kTileVectors * kLanes);
  const Scratch<float> biases(threads, tiling.padded());
  const Partition partition(experts, rows, threads);
  const PackedWeights weights(weight, tiling, partition, threads);

  parallel_for(partition.tasks(), threads, [&](int64_t task, int thread) {
    const int64_t k = task / partition.parts;
    const float* packed = weights.for_task(k, thread);
    fill(biases[thread], tiling.padded(), 0);
    if (bias) copy(bias.row(k), tiling.width, biases[thread]);
    partition.for_blocks(task, [&](int64_t, Block block, Block next) {
      Prefetcher ahead;
      prefetch_rows(ahead, x, next);
      prefetch_rows(ahead, out, next);
      input.read(block, thread);
      for (int64_t t = 0; t < tiling.count; ++t) {
        const int64_t stride = tiling.stride(t), columns = tiling.columns(t);
        float *scratch = tile_sums[thread], *result = out.row(k, block.begin) + tiling.begin(t);
        Sums sums{biases[thread] + tiling.begin(t), 0, scratch, stride};
        for (int64_t word = 0; word < input.words; ++word) {
          if (word == input.words - 1 && columns == stride) {
            sums.to = result;
            sums.to_stride = tiling.width;
          }
          const SparseRows sparse{input.row(thread, 0) + word * kWord, input.stride, 1,
                                  input.bits(thread, word), block.size()};
          const float* tile = packed + tiling.offset(t, word, input.width);
          const float* next_tile = tile + std::min(kWord, input.width - word * kWord) * stride;
          with_vectors(stride,
                       [&](auto v) { multiply_tile<v>(sparse, tile, next_tile, sums, ahead); });
          sums.from = scratch;
          sums.from_stride = stride;
        }
        for (int64_t r = 0; sums.to == scratch && r < block.size(); ++r) {
          copy(sums.at(r, 0).from, columns, result + r * tiling.width);
        }
      }
    });
  });
}

// The gradients of one block of rows at a time, on one thread's buffers.
class BlockGradients {
 public:
  BlockGradients(const InputBlocks& input, Tiling tiling, int threads, bool sampled)
      : input_(input),
        tiling_(tiling),
        grads_(threads, kBlockRows * tiling.padded()),
        column_bits_(threads, input.words * kBlockRows),
        partials_(threads, sampled ? kBlockRows * kWord * kLanes : 0) {}

  // Packs the output's gradient tile by tile, and sums its columns.
  void read(In grad, Block block, int thread, float* column_sums) const {
    fill(column_sums, tiling_.padded(), 0);
    for (int64_t t = 0; t < tiling_.count; ++t) {
      const int64_t begin = tiling_.begin(t), stride = tiling_.stride(t);
      const int64_t columns = tiling_.columns(t);
      float *to = grad_tile(thread, t), *sums = column_sums + begin;
      for (int64_t row = block.begin; row < block.end; ++row, to += stride) {
        const float* from = grad.row(block.expert, row) + begin;
        for_vectors(columns, [=](auto at) {
          const Vec value = at.get(from);
          store(to + at.column, value);
          store(sums + at.column, load(sums + at.column) + value);
        });
      }
    }
  }

  // packed += input^T x grad, in the layout of PackedWeights.
  void add_weight_gradient(Block block, int thread, float* packed, Prefetcher& ahead) const {
    uint64_t* columns = column_bits_[thread];
    std::copy_n(input_.bits(thread, 0), input_.words * kBlockRows, columns);
    for (int64_t i = 0; i < input_.words * kBlockRows; i += kWord) transpose_bits(columns + i);
    for (int64_t t = 0; t < tiling_.count; ++t) {
      const int64_t stride = tiling_.stride(t);
      for (int64_t r = 0; r < block.size(); r += kWord) {
        for (int64_t word = 0, first = 0; word < input_.words; ++word, first += kWord) {
          const SparseRows sparse{input_.row(thread, r) + first, 1, input_.stride,
                                  columns + word * kBlockRows + r,
                                  std::min(kWord, input_.width - first)};
          float* sums = packed + tiling_.offset(t, word, input_.width);
          const float* tile = grad_tile(thread, t) + r * stride;
          with_vectors(stride, [&](auto v) {
            multiply_tile<v>(sparse, tile, nullptr, {sums, stride, sums, stride}, ahead);
          });
        }
      }
    }
  }

  // Writes grad x weight into `out` [rows, width], only where the input is not zero.
  void sample_input_gradient(const float* packed, Block block, int thread, float* out) const {
    for (int64_t word = 0; word < input_.words; ++word) {
      for (int64_t t = 0; t < tiling_.count; ++t) {
        const bool last = t == tiling_.count - 1;
        const float* next =
            packed + tiling_.offset(last ? 0 : t + 1, (word + last) % input_.words, input_.width);
        with_vectors(tiling_.stride(t), [&](auto v) {
          sample_tile<v>(input_.bits(thread, word), block.size(), grad_tile(thread, t),
                         packed + tiling_.offset(t, word, input_.width), next, t == 0,
                         partials_[thread], last ? out + word * kWord : nullptr, input_.width);
        });
      }
    }
  }

 private:
  float* grad_tile(int thread, int64_t t) const {
    return grads_[thread] + tiling_.begin(t) * kBlockRows;
  }

  const InputBlocks& input_;
  Tiling tiling_;
  Scratch<float> grads_;
  Scratch<uint64_t> column_bits_;
  Scratch<float> partials_;
};

// The input's gradient is computed here only if `rectify`: the sampled product is exact only
// where the zeros come from this op's own ReLU and dropout.
inline void linear_backward(In grad, In x, In mean, In rstd, In gain, In shift, Seed seed,
                            double dropout, bool batch_stats, Index count, bool rectify, In weight,
                            Out grad_x, Out grad_gain, Out grad_shift, Out grad_weight,
                            Out grad_bias) {
  const int64_t experts = grad.shape[0], rows = grad.shape[1], width = x.shape[2];
  const Tiling tiling(grad.shape[2]);
  const int threads = threads_for(experts * (rows + kLanes) * width * tiling.vectors);
  const Activation activation(x, mean, rstd, gain, shift, seed, dropout);
  const InputBlocks input(x, rectify ? &activation : nullptr, threads);
  const BlockGradients gradients(input, tiling, threads, rectify);

  // Each part of an expert's rows has its own sum of the weights' gradient.
  const Partition partition(experts, rows, threads);
  const Blocks& blocks = partition.blocks;
  const int64_t parts = partition.parts;
  const PackedWeights weights(rectify ? weight : In{}, tiling, partition, threads);
  const Scratch<float> weight_sums(parts > 1 ? experts * parts : threads, width * tiling.padded());
  const Scratch<float> bias_sums(blocks.count(), tiling.padded());
  const Scratch<float> activation_sums(blocks.count(), rectify ? 2 * width : 0);

  // Adds up the parts' sums, from number `first` on, into one tile of expert k's gradients.
  const auto write_tile = [&](int64_t k, int64_t t, int64_t first) {
    const int64_t begin = tiling.begin(t), stride = tiling.stride(t), columns = tiling.columns(t);
    float* total = weight_sums[first] + begin * width;
    for (int64_t part = 1; part < parts; ++part) {
      add_scaled(weight_sums[first + part] + begin * width, 1, width * stride, total);
    }
    transpose(total, stride, width, columns, grad_weight.row(k, begin), width);
    sum_partials(bias_sums, k * blocks.per_expert(), blocks.per_expert(), begin, columns,
                 grad_bias.row(k) + begin);
  };

  parallel_for(partition.tasks(), threads, [&](int64_t task, int thread) {
    const float* packed = weights.for_task(task / parts, thread);
    const int64_t slot = parts > 1 ? task : thread;
    fill(weight_sums[slot], width * tiling.padded(), 0);
    partition.for_blocks(task, [&](int64_t id, Block block, Block next) {
      Prefetcher ahead;
      prefetch_rows(ahead, x, next);
      prefetch_rows(ahead, grad, next);
      prefetch_rows(ahead, grad_x, block);
      input.read(block, thread);
      gradients.read(grad, block, thread, bias_sums[id]);
      gradients.add_weight_gradient(block, thread, weight_sums[slot], ahead);
      if (!rectify) return;
      gradients.sample_input_gradient(packed, block, thread, grad_x.row(block.expert, block.begin));
      fill(activation_sums[id], 2 * width, 0);
      for (int64_t r = 0; r < block.size(); ++r) {
        float* row = grad_x.row(block.expert, block.begin + r);
        activation.backward(block.expert, block.begin + r, input.row(thread, r), row, row,
                            activation_sums[id]);
      }
    });
    for (int64_t t = 0; parts == 1 && t < tiling.count; ++t) write_tile(task, t, slot);
  });

  parallel_for(parts > 1 ? experts * tiling.count : 0, threads, [&](int64_t task, int) {
    write_tile(task / tiling.count, task % tiling.count, task / tiling.count * parts);
  });
  if (rectify) {
    activation.finish_backward(blocks, activation_sums, batch_stats, count, grad_x, grad_gain,
                               grad_shift);
  }
}

}  // namespace moefast::MOEFAST_TARGET
