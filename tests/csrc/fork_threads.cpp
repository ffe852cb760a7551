// Stands in for OpenMP's fork, with threads that the sanitizers understand.
#include <thread>
#include <vector>

extern "C" {
int forks = 0;

void fork_threads(void (*body)(void*), void* data, unsigned threads, unsigned) {
  ++forks;
  std::vector<std::thread> running;
  for (unsigned i = 0; i < threads; ++i) running.emplace_back(body, data);
  for (std::thread& thread : running) thread.join();
}
}
