// Groups edges by target, by source and by graph, with stable counting sorts.
#pragma once

namespace moefast::MOEFAST_TARGET {

using IndexOut = Array<int32_t>;

template <class Key>
void group_by(int64_t count, Key key, IndexOut ptr, IndexOut order) {
  const int64_t groups = ptr.shape[0] - 1;
  std::fill_n(ptr.data, groups + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++ptr[key(i)];
  for (int64_t group = 0; group < groups; ++group) ptr[group + 1] += ptr[group];
  for (int64_t i = count; i-- > 0;) {
    const int32_t position = --ptr[key(i)];
    if (order) order[position] = static_cast<int32_t>(i);
  }
}

// Groups rows by a value of `index`, which it validates.
inline void group_rows(Array<const int64_t> index, IndexOut ptr, IndexOut order) {
  for (int64_t i = 0; i < index.shape[0]; ++i) {
    if (index[i] < 0 || index[i] >= ptr.shape[0] - 1) throw std::invalid_argument("invalid index");
  }
  group_by(
      index.shape[0], [&](int64_t i) { return index[i]; }, ptr, order);
}

// Always validates: that is cheap here, and every other kernel trusts these indices.
inline void plan(Array<const int64_t> edge_index, Array<const int64_t> batch, IndexOut source,
                 IndexOut target, IndexOut in_ptr, IndexOut in_edge, IndexOut out_ptr,
                 IndexOut out_edge, IndexOut node_graph, IndexOut node_ptr, IndexOut edge_ptr,
                 IndexOut graph_edge) {
  const int64_t edges = source.shape[0], nodes = node_graph.shape[0];
  const int64_t graphs = node_ptr.shape[0] - 1;
  for (int64_t v = 0, previous = 0; v < nodes; ++v) {
    const int64_t graph = batch ? batch[v] : 0;
    if (graph < previous || graph >= graphs) throw std::invalid_argument("invalid batch");
    previous = node_graph[v] = static_cast<int32_t>(graph);
  }
  for (int64_t e = 0; e < edges; ++e) {
    const int64_t s = edge_index[e], d = edge_index[edges + e];
    if (s < 0 || s >= nodes || d < 0 || d >= nodes || node_graph[s] != node_graph[d]) {
      throw std::invalid_argument("invalid edge_index");
    }
    source[e] = static_cast<int32_t>(s);
    target[e] = static_cast<int32_t>(d);
  }
  group_by(
      edges, [&](int64_t e) { return target[e]; }, in_ptr, in_edge);
  group_by(
      edges, [&](int64_t e) { return source[e]; }, out_ptr, out_edge);
  group_by(
      edges, [&](int64_t e) { return node_graph[source[e]]; }, edge_ptr, graph_edge);
  group_by(nodes, [&](int64_t v) { return node_graph[v]; }, node_ptr, {});
}

}  // namespace moefast::MOEFAST_TARGET
