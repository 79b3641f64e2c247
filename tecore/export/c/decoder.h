/* A whole model, from a file that `tecore pack` made with this library. Each step is one call, on
 * one team of threads. A decoder holds one sequence, and is for one thread at a time; decoders of
 * the same file share its weights. */

typedef struct {
  int64_t vocab_size;
  int64_t context; /* the most tokens that it can hold */
  int64_t length;  /* how many it holds */
  int64_t *words_;
  size_t bytes_;
  void *zeros_;
  /* For a model that keeps states: the tokens that they cover, their journal's slot, and the index
   * of the last checkpoint, which is the present state. */
  int64_t computed_, journal_, present_;
} tecore_decoder;

typedef struct {
  int64_t length, slot; /* slot 0 holds the zeros before the first token */
} tecore_checkpoint_;

int32_t tecore_replay(int64_t *replay);

$DECLARATIONS

static inline tecore_kernel_ *tecore_find_(const char *symbol) {
$LOOKUPS
  return NULL;
}

static inline void tecore_decoder_close(tecore_decoder *decoder) {
  if (decoder->words_) munmap(decoder->words_, decoder->bytes_);
  free(decoder->zeros_);
  memset(decoder, 0, sizeof *decoder);
}

/* Version 1's covers the step alone. Later ones cover the weights too, 32 bits to a digit. */
static inline uint64_t tecore_checksum_(const int64_t *words) {
  const uint64_t base = ${CHECKSUM_BASE}u, square = base * base;
  uint64_t sum = 0;
  if (words[$VERSION] == 1)
    for (int64_t i = $CHECKSUM + 1; i < words[$WORDS]; i++)
      sum = sum * 1099511628211u + (uint64_t)words[i];
  else
    for (int64_t i = $CHECKSUM + 1, stop = words[$FILE_BYTES] / 8; i < stop; i++)
      sum = sum * square + ((uint32_t)words[i] * base + ((uint64_t)words[i] >> 32));
  return sum;
}

static inline const char *tecore_fault_of_(const int64_t *words, int64_t bytes) {
  if (words[$MAGIC] != $MAGIC_VALUE) return "it is not from `tecore pack`";
  if (words[$VERSION] < 1 || words[$VERSION] > $VERSION_VALUE)
    return "it has another format version; pack it again";
  if (words[$FILE_BYTES] > bytes) return "it is cut off";
  if (words[$WORDS] < $REPLAY || words[$WORDS] > bytes / 8) return "it is damaged";
  return tecore_checksum_(words) == (uint64_t)words[$CHECKSUM] ? NULL : "it is damaged";
}

static inline tecore_status tecore_load_(tecore_decoder *decoder, const char *path,
                                         tecore_error *error) {
  const char *unusable = "the model's file cannot be used: ";
  struct stat file;
  int descriptor = open(path, O_RDONLY | O_NONBLOCK);
  if (descriptor < 0) return tecore_fail_(error, TECORE_BAD_FILE, unusable, strerror(errno));
  if (fstat(descriptor, &file) || !S_ISREG(file.st_mode) || file.st_size < 8 * $REPLAY) {
    close(descriptor);
    return tecore_fail_(error, TECORE_BAD_FILE, unusable, "it is not from `tecore pack`");
  }
  decoder->bytes_ = (size_t)file.st_size;
  void *mapped = mmap(NULL, decoder->bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (mapped == MAP_FAILED) return tecore_fail_(error, TECORE_NO_MEMORY, unusable, "no memory");
  int64_t *words = decoder->words_ = (int64_t *)mapped;
  const char *fault = tecore_fault_of_(words, file.st_size);
  if (fault) return tecore_fail_(error, TECORE_BAD_FILE, unusable, fault);

  for (int64_t i = words[$KERNELS]; i < words[$PATCHES]; i += 2) {
    const char *symbol = (const char *)(words + words[$SYMBOLS]) + words[i + 1];
    if (!(words[words[i]] = (int64_t)(intptr_t)tecore_find_(symbol)))
      return tecore_fail_(error, TECORE_BAD_FILE, "this library lacks the model's kernel ", symbol);
  }
  if (!(decoder->zeros_ = calloc((size_t)words[$ZERO_BYTES] + 64, 1)))
    return tecore_fail_(error, TECORE_NO_MEMORY, "no memory for the model's KV cache", "");
  int64_t zeros = ((int64_t)(intptr_t)decoder->zeros_ + 63) & -64;
  for (int64_t i = words[$IN_FILE]; i < words[$KERNELS]; i++)
    words[words[i]] += i < words[$IN_ZEROS] ? (int64_t)(intptr_t)mapped : zeros;
  decoder->vocab_size = words[$VOCAB_SIZE];
  decoder->context = words[$CONTEXT];
  return TECORE_OK;
}

/* Maps the file and reads it once to check it. It must not change until `tecore_decoder_close`. */
static inline tecore_status tecore_decoder_open(tecore_decoder *decoder, const char *path,
                                                tecore_error *error) {
  memset(decoder, 0, sizeof *decoder);
  tecore_status status = tecore_check_cpu(error);
  if (!status) status = tecore_load_(decoder, path, error);
  if (status) tecore_decoder_close(decoder);
  return status;
}

/* In a file of version 1, the wanted token takes the first row, as a request of its own. */
static inline tecore_status tecore_step_(int64_t *words, const int32_t *tokens, int64_t count,
                                         int64_t start, float *logits, tecore_error *error) {
  int32_t *starts = (int32_t *)(intptr_t)words[$STARTS];
  int32_t *seq_lens = (int32_t *)(intptr_t)words[$SEQ_LENS];
  int64_t is_first_version = words[$VERSION] == 1, wanted = logits != NULL;
  int64_t moves = wanted && count > 1, requests = 1 + (is_first_version && moves);
  int64_t *replay = words + (is_first_version ? $SYMBOLS + 1 : $REPLAY);
  if (!is_first_version) {
    *(int32_t *)(intptr_t)words[$MOVES] = (int32_t)count - 1;
    *(int64_t *)(intptr_t)words[$WANTED_POSITIONS] = (start + count - 1) * words[$POSITION_STRIDE];
    ((int32_t *)(intptr_t)words[$WANTED_STARTS])[1] = (int32_t)wanted;
  }
  for (int64_t i = 0; i < count; i++) {
    int64_t row = (i + requests - 1) % count;
    ((int64_t *)(intptr_t)words[$TOKENS])[row] = tokens[i];
    ((int64_t *)(intptr_t)words[$POSITIONS])[row] = (start + i) * words[$POSITION_STRIDE];
    ((int64_t *)(intptr_t)words[$SLOTS])[row] = start + i;
  }
  starts[1] = 1;
  starts[requests] = (int32_t)count;
  seq_lens[0] = (int32_t)(start + count);
  seq_lens[1] = seq_lens[0] - 1;

  const int64_t lengths[] = {count, requests, requests + 1, wanted, wanted, moves};
  for (int64_t i = words[$PATCHES]; i < words[$IN_LOGITS]; i += 3)
    words[words[i]] = lengths[words[i + 1]] * words[i + 2];
  for (int64_t i = words[$IN_LOGITS]; i < words[$SYMBOLS]; i += 2)
    words[words[i]] = (int64_t)(intptr_t)logits + words[i + 1];
  char *refusal = (char *)(intptr_t)replay[$MESSAGE];
  refusal[0] = 0;
  replay[$NEXT] = 0;
  return tecore_replay(replay) ? tecore_refused_(error, refusal) : TECORE_OK;
}

/* NULL for a model that keeps only keys and values. */
static inline tecore_checkpoint_ *tecore_checkpoints_(const int64_t *words) {
  return words[$VERSION] == 1 ? NULL : (tecore_checkpoint_ *)(intptr_t)words[$CHECKPOINTS];
}

static inline int64_t tecore_free_slot_(const tecore_checkpoint_ *kept, int64_t count) {
  for (int64_t slot = 1;; slot++) {
    int64_t i = 0;
    while (i < count && kept[i].slot != slot) i++;
    if (i == count) return slot;
  }
}

/* Adds a checkpoint, and drops those that are too close to others or too old. */
static inline void tecore_keep_(tecore_decoder *decoder, tecore_checkpoint_ newest) {
  const int64_t *words = decoder->words_;
  tecore_checkpoint_ *kept = tecore_checkpoints_(words);
  int64_t last = decoder->present_, old = 0;
  if (!last || newest.length - kept[last - 1].length > words[$GAP]) last++;
  kept[last] = newest;
  while (kept[old + 1].length <= decoder->computed_ - words[$REACH]) old++;
  decoder->present_ = last - old;
  memmove(kept, kept + old, (size_t)(last - old + 1) * sizeof *kept);
}

/* A step of a model that keeps states. It writes nothing that the steps before it have left. */
static inline tecore_status tecore_step_states_(tecore_decoder *decoder, const int32_t *tokens,
                                                int64_t count, float *logits,
                                                tecore_error *error) {
  int64_t *words = decoder->words_, lag = words[$LAG];
  const tecore_checkpoint_ *kept = tecore_checkpoints_(words), present = kept[decoder->present_];
  int64_t pending = decoder->computed_ - present.length, chunks = (pending + count) / lag;
  int64_t folded = chunks > 1 ? (chunks - 1) * lag : 0;
  int64_t slot = folded ? tecore_free_slot_(kept, decoder->present_ + 1) : present.slot;
  int64_t journal = folded ? !decoder->journal_ : decoder->journal_;
  const int64_t row[] = {present.slot, slot, decoder->journal_, journal, pending, folded};
  for (int i = 0; i < 6; i++) ((int32_t *)(intptr_t)words[$STATE_SLOTS])[i] = (int32_t)row[i];
  tecore_status status = tecore_step_(words, tokens, count, decoder->computed_, logits, error);
  if (status) return status;
  const tecore_checkpoint_ newest = {present.length + folded, slot};
  decoder->computed_ += count;
  decoder->journal_ = journal;
  if (folded) tecore_keep_(decoder, newest);
  return TECORE_OK;
}

/* Takes the states back to the sequence's length, or to the last checkpoint before it. */
static inline void tecore_cut_states_(tecore_decoder *decoder) {
  tecore_checkpoint_ *kept = decoder->words_ ? tecore_checkpoints_(decoder->words_) : NULL;
  if (!kept || decoder->computed_ <= decoder->length) return;
  decoder->computed_ = decoder->length;
  while (kept[decoder->present_].length > decoder->length) {
    if (decoder->present_) decoder->present_--;
    else memset(kept, 0, sizeof *kept);
    decoder->computed_ = kept[decoder->present_].length;
  }
}

/* Appends the tokens, and writes the `vocab_size` logits of what follows, unless `logits` is NULL.
 * After an error the sequence is as it was. */
static inline tecore_status tecore_decoder_extend(tecore_decoder *decoder, const int32_t *tokens,
                                                  int64_t count, float *logits,
                                                  tecore_error *error) {
  const char *fault = NULL;
  if (!decoder->words_) fault = "the decoder is not open";
  else if (count < 1 || !tokens) fault = "there are no tokens";
  else if (count > decoder->context - decoder->length) fault = "the tokens do not fit the context";
  for (int64_t i = 0; !fault && i < count; i++)
    if (tokens[i] < 0 || tokens[i] >= decoder->vocab_size) fault = "a token is out of range";
  if (fault) return tecore_fail_(error, TECORE_BAD_ARGUMENT, fault, "");

  int64_t *words = decoder->words_, most = words[$MOST_TOKENS];
  int64_t start = decoder->length, stop = start + count, has_states = !!tecore_checkpoints_(words);
  if (has_states) {
    int32_t *history = (int32_t *)(intptr_t)words[$HISTORY];
    memcpy(history + start, tokens, (size_t)count * sizeof *tokens);
    start = decoder->computed_;
    tokens = history + start;
  }
  for (; start < stop; start += count, tokens += count) {
    count = stop - start < most ? stop - start : most;
    float *wanted = start + count == stop ? logits : NULL;
    tecore_status status = has_states ? tecore_step_states_(decoder, tokens, count, wanted, error)
                                      : tecore_step_(words, tokens, count, start, wanted, error);
    if (status) {
      tecore_cut_states_(decoder);
      return status;
    }
  }
  decoder->length = stop;
  return TECORE_OK;
}

/* Keeps the first `length` tokens. A model that keeps states may compute some of them again. */
static inline tecore_status tecore_decoder_truncate(tecore_decoder *decoder, int64_t length,
                                                    tecore_error *error) {
  if (length < 0 || length > decoder->length)
    return tecore_fail_(error, TECORE_BAD_ARGUMENT, "length is not within the sequence", "");
  decoder->length = length;
  tecore_cut_states_(decoder);
  return TECORE_OK;
}
