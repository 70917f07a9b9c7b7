// Embeds sentences with all-MiniLM-L6-v2, and ranks the others by their likeness to the first.
//
//   hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx vocab.txt --local-dir model
//   rabbet export model/onnx/model.onnx -o minilm --name minilm
//   cmake -S examples/embed -B embed -D minilm_DIR=$PWD/minilm && cmake --build embed
//   embed/embed model/vocab.txt "baking bread" "the train is late" "knead the dough"
#include <cctype>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "minilm.h"

// BERT's WordPiece. It folds only ASCII letters to lower case, so it is for English.
class Tokenizer {
public:
  explicit Tokenizer(const std::string &path) {
    std::ifstream file(path);
    int64_t id = 0;
    for (std::string piece; file >> piece;)
      ids.emplace(piece, id++);
    if (!ids.count("[CLS]") || !ids.count("[SEP]") || !ids.count("[UNK]"))
      throw std::runtime_error(path + " cannot be read as BERT's vocab.txt");
  }

  std::vector<int64_t> encode(const std::string &sentence) const {
    std::vector<int64_t> tokens{ids.at("[CLS]")};
    std::string word;
    for (unsigned char c : sentence + " ") {
      if (!std::isspace(c) && !std::ispunct(c)) {
        word += static_cast<char>(std::tolower(c));
        continue;
      }
      append(word, tokens);
      append(std::ispunct(c) ? std::string(1, c) : "", tokens);
      word.clear();
    }
    tokens.push_back(ids.at("[SEP]"));
    return tokens;
  }

private:
  // The longest known piece each time. A word with an unknown part is unknown as a whole.
  void append(const std::string &word, std::vector<int64_t> &tokens) const {
    const size_t before = tokens.size();
    for (size_t start = 0, end = word.size(); start < word.size();) {
      auto found = ids.find((start ? "##" : "") + word.substr(start, end - start));
      if (found != ids.end()) {
        tokens.push_back(found->second);
        start = end, end = word.size();
      } else if (--end == start) {
        tokens.resize(before);
        return tokens.push_back(ids.at("[UNK]"));
      }
    }
  }

  std::unordered_map<std::string, int64_t> ids;
};

// The mean of the tokens' vectors, at length 1, so that a dot product is a cosine.
std::vector<float> embed(minilm_context *context, std::vector<int64_t> ids) {
  const auto length = static_cast<int64_t>(ids.size());
  std::vector<int64_t> ones(length, 1), zeros(length, 0);
  rabbet_tensor inputs[minilm_INPUT_COUNT], outputs[minilm_OUTPUT_COUNT];
  inputs[minilm_INPUT_input_ids] = {ids.data(), RABBET_INT64, 2, {1, length}};
  inputs[minilm_INPUT_attention_mask] = {ones.data(), RABBET_INT64, 2, {1, length}};
  inputs[minilm_INPUT_token_type_ids] = {zeros.data(), RABBET_INT64, 2, {1, length}};
  if (minilm_run(context, inputs, outputs) != 0)
    throw std::runtime_error(minilm_error(context));

  const rabbet_tensor &hidden = outputs[minilm_OUTPUT_last_hidden_state];
  std::vector<float> sum(hidden.shape[2]);
  for (size_t i = 0; i < length * sum.size(); i++)
    sum[i % sum.size()] += static_cast<const float *>(hidden.data)[i];
  const float norm = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0f));
  for (float &element : sum)
    element /= norm;
  return sum;
}

int main(int argc, char **argv) try {
  if (argc < 4)
    throw std::runtime_error("usage: embed VOCAB.txt QUERY SENTENCE...");
  const Tokenizer tokenizer(argv[1]);
  std::unique_ptr<minilm_context, void (*)(minilm_context *)> context(minilm_create(0), minilm_destroy);
  if (!context)
    throw std::runtime_error(minilm_error(nullptr));

  const auto query = embed(context.get(), tokenizer.encode(argv[2]));
  std::multimap<float, const char *, std::greater<>> ranked;
  for (int i = 3; i < argc; i++) {
    const auto other = embed(context.get(), tokenizer.encode(argv[i]));
    ranked.emplace(std::inner_product(query.begin(), query.end(), other.begin(), 0.0f), argv[i]);
  }
  for (const auto &[cosine, sentence] : ranked)
    std::printf("%6.3f  %s\n", cosine, sentence);
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
