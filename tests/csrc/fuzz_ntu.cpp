// Feeds mutations of sample files to the NTU parser. Build it with -fsanitize=address,undefined.
// Usage: fuzz_ntu SEED ROUNDS SAMPLE...
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>
#include <string>

#include "ntu.h"

using namespace fastfusion::ntu;

static void mutate(std::string& text, std::mt19937& random) {
  static const char* const kTokens[] = {"0",
                                        "1",
                                        "2",
                                        "16",
                                        "17",
                                        "25",
                                        "-",
                                        ".",
                                        "E",
                                        "e+",
                                        "1E29",
                                        "9E999",
                                        "1E-999",
                                        "NaN",
                                        "Na",
                                        "\n",
                                        "\r",
                                        " ",
                                        "\xef\xbb\xbf",
                                        "2147483648",
                                        "18446744073709551616",
                                        "0.000000000000000000000000000000001",
                                        "99999999999999999999999999"};
  if (text.empty()) return;
  const size_t at = random() % text.size(), line = text.rfind('\n', at) + 1;
  const char* token = kTokens[random() % std::size(kTokens)];
  switch (random() % 7) {
    case 0: text[at] = char(random()); break;
    case 1: text.resize(at); break;
    case 2: text.erase(at, random() % 200); break;
    case 3: text.insert(at, token); break;
    case 4: text.insert(line, text.substr(random() % text.size(), random() % 2000)); break;
    case 5: text.replace(line, text.find_first_of(" \n", line) - line, token); break;
    default:  // gives a body another ID, which keeps the file valid and exercises the choice of actors
      if (const size_t id = text.find("7205", at); id != text.npos && id + 17 < text.size())
        text[id + 16] = '0' + random() % 10;
  }
}

int main(int count, char** arguments) {
  std::mt19937 random(std::stoul(arguments[1]));
  std::vector<std::string> samples;
  for (int i = 3; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary);
    samples.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  long accepted = 0, refused = 0;
  for (long round = std::stol(arguments[2]); round > 0; --round) {
    std::string text = samples[random() % samples.size()];
    for (int changes = 1 + random() % 3; changes > 0; --changes) mutate(text, random);
    const std::vector<char> exact(text.begin(), text.end());  // a string's terminator would hide a read past the end
    try {
      const Actors actors = choose_actors(parse({exact.data(), exact.size()}, 1000));
      if (actors.persons > 2 || actors.values.size() != size_t(actors.persons) * actors.frames * kPoseSize) return 1;
      for (float value : actors.values) {
        if (std::isinf(value)) return 1;
      }
      ++accepted;
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  std::printf("%ld %ld\n", accepted, refused);
}
