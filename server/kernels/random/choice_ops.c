// Random choices: shuffles, classes by their logits, and the candidates of sampled losses.
#include <float.h>
#include <math.h>

#include "common/base/alloc.h"
#include "server/kernels/cast.h"
#include "server/kernels/random/source.h"
#include "server/runtime/step.h"

// The Fisher-Yates shuffle, of rows.
static pd_status *shuffle(pd_context *context) {
  const pd_tensor *value = context->inputs[0];
  int64_t rows = value->count > 1 ? value->sizes[0] : 1;
  pd_philox_words words = {0};
  PD_TRY(pd_take_generator(context, (uint64_t)(rows + 2) / 4, &words.generator));
  if (rows == 1) {
    pd_output_forward(context, 0, 0);
    return NULL;
  }
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(value)));
  int64_t *left = pd_calloc((size_t)rows, sizeof *left), row_size = value->count / rows;
  if (!left) return pd_out_of_memory();
  for (int64_t i = 0; i < rows; i++) left[i] = i;
  for (int64_t i = 0; i < rows; i++) {
    int64_t *chosen = &left[i + pd_philox_word(&words) % (rows - i)];
    pd_elements_copy(value->dtype, pd_tensor_at(context->outputs[0], i * row_size),
                     pd_tensor_at(value, *chosen * row_size), row_size);
    *chosen = left[i];
  }
  pd_free(left);
  return NULL;
}

// ---- Multinomial ----

typedef struct multinomial_job {
  pd_philox generator;
  const pd_tensor *logits;
  pd_tensor *output;
  atomic_bool lacks_memory;
} multinomial_job;

// Turns logits into running sums of weights. One that is not finite has no weight.
static void accumulate_weights(double *values, size_t count) {
  double largest = -DBL_MAX, sum = 0;
  for (size_t i = 0; i < count; i++)
    largest = isfinite(values[i]) && values[i] > largest ? values[i] : largest;
  for (size_t i = 0; i < count; i++) {
    if (isfinite(values[i])) sum += exp(values[i] - largest);
    values[i] = sum;
  }
}

// The rows read the stream one after another, as TensorFlow's do when it uses one thread.
static void sample_rows(void *context, int64_t begin, int64_t end) {
  multinomial_job *job = context;
  int64_t classes = job->logits->sizes[1], samples = job->output->sizes[1];
  double *sums = pd_calloc((size_t)classes, sizeof *sums);
  if (!sums) job->lacks_memory = true;
  pd_philox_words words = {.generator = job->generator};
  pd_philox_skip(&words.generator, (uint64_t)(begin * samples / 2));
  if (begin * samples % 2) pd_philox_unit(&words);
  for (int64_t row = begin; sums && row < end; row++) {
    pd_cast_elements(PD_FLOAT64, sums, job->logits->dtype, pd_tensor_at(job->logits, row * classes),
                     (size_t)classes);
    accumulate_weights(sums, (size_t)classes);
    for (int64_t i = 0; i < samples; i++) {
      double target = pd_philox_unit(&words) * sums[classes - 1];
      int64_t chosen = 0;
      for (int64_t left = classes + 1; left > 1; left -= left / 2)
        chosen += sums[chosen + left / 2 - 1] <= target ? left / 2 : 0;
      memcpy(pd_tensor_at(job->output, row * samples + i), &chosen, pd_dtype_size(job->output->dtype));
    }
  }
  pd_free(sums);
}

static pd_status *multinomial(pd_context *context) {
  multinomial_job job = {.logits = context->inputs[0]};
  int64_t samples;
  PD_TRY(pd_input_check_rank(context, 0, 2));
  PD_TRY(pd_input_int(context, 1, &samples));
  int64_t rows = job.logits->sizes[0], classes = job.logits->sizes[1];
  PD_REQUIRE(classes && classes < INT32_MAX, "logits has shape %s, and needs from 1 to 2^31 classes",
             PD_SHAPE_TEXT(job.logits));
  PD_REQUIRE(samples >= 0, "num_samples, %" PRId64 ", is negative", samples);
  PD_TRY(pd_output_new(context, 0, PD_DIMS(rows, samples)));
  job.output = context->outputs[0];
  PD_TRY(pd_take_generator(
      context, (uint64_t)rows * pd_align_up((size_t)samples, 4) * 2 * PD_BLOCKS_PER_ELEMENT, &job.generator));
  if (job.output->count)
    pd_parallel_for(context->pool, rows, (size_t)(classes + samples) * 128, sample_rows, &job);
  return job.lacks_memory ? pd_out_of_memory() : NULL;
}

// ---- Candidates ----

// Classes and the places at which they were sampled.
typedef struct class_places {
  pd_table table;
  pd_table_entry *entries;  // one for each place
} class_places;

static pd_status *places_init(class_places *own, int64_t count) {
  *own = (class_places){.entries = pd_calloc((size_t)count + 1, sizeof *own->entries)};
  return own->entries ? NULL : pd_out_of_memory();
}

static void places_clear(class_places *own) {
  pd_table_drain(&own->table);
  pd_free(own->entries);
}

// -1 if the class is not there.
static int64_t place_of(const class_places *own, int64_t class) {
  const pd_table_entry *entry = pd_table_find(&own->table, pd_hash_number((uint64_t) class));
  return entry ? entry - own->entries : -1;
}

// Returns false, and changes nothing, if the class is there already.
static bool add_place(class_places *own, int64_t class, int64_t place) {
  if (place_of(own, class) >= 0) return false;
  pd_table_insert(&own->table, &own->entries[place], pd_hash_number((uint64_t) class));
  return true;
}

typedef struct sampler_kind {
  pd_random_source source;
  bool is_logarithmic;
} sampler_kind;

typedef struct sampler {
  pd_philox_words words;
  bool is_logarithmic;
  int64_t range, wanted, tries;
} sampler;

// TensorFlow sets this much of the stream aside for each candidate.
enum { BLOCKS_PER_CANDIDATE = 512 };

static int64_t try_candidate(sampler *own) {
  own->tries++;
  uint64_t range = (uint64_t)own->range;
  if (own->is_logarithmic)
    return (int64_t)(((uint64_t)exp(pd_philox_unit(&own->words) * log1p((double)range)) - 1) % range);
  // Leaving out the lowest numbers makes the rest a multiple of the range.
  uint64_t lowest = range & (range - 1) ? UINT64_MAX % range + 1 : 0, bits;
  do {
    bits = pd_philox_word(&own->words);
    bits |= (uint64_t)pd_philox_word(&own->words) << 32;
  } while (bits < lowest);
  return (int64_t)(bits % range);
}

static pd_status *pick_candidates(const pd_context *context, sampler *own, int64_t *candidates) {
  bool unique = pd_attr_bool(pd_attrs_of(context), "unique");
  PD_REQUIRE(!unique || own->wanted <= own->range,
             "%" PRId64 " unique candidates cannot come from a range_max of %" PRId64, own->wanted,
             own->range);
  class_places seen;
  pd_status *status = places_init(&seen, unique ? own->wanted : 0);
  for (int64_t count = 0; !status && count < own->wanted;) {
    candidates[count] = try_candidate(own);
    count += !unique || add_place(&seen, candidates[count], count);
    status = pd_status_retain(pd_cancel_reason(&context->step->cancel));
  }
  places_clear(&seen);
  return status;
}

// How often each class would be sampled on average, if that always took as many tries as it did now.
static pd_status *output_expected_counts(pd_context *context, uint32_t output, const sampler *own,
                                         const pd_tensor *classes) {
  PD_TRY(pd_output_new(context, output, pd_tensor_dims(classes)));
  double range = (double)own->range;
  for (int64_t i = 0; i < classes->count; i++) {
    double class = (double)pd_tensor_int(classes, i);
    float chance = (float)(own->is_logarithmic ? log((class + 2) / (class + 1)) / log1p(range) : 1 / range);
    ((float *)context->outputs[output]->data)[i] =
        own->tries == own->wanted ? chance * (float)own->tries : -expm1f((float)own->tries * log1pf(-chance));
  }
  return NULL;
}

static pd_status *check_true_classes(const pd_context *context) {
  const pd_tensor *classes = context->inputs[0];
  int64_t columns = pd_attr_int(pd_attrs_of(context), "num_true");
  PD_REQUIRE(classes->rank == 2 && classes->sizes[1] == columns,
             "true_classes must be a matrix of num_true = %" PRId64 " columns, but has shape %s", columns,
             PD_SHAPE_TEXT(classes));
  return NULL;
}

static pd_status *sample_candidates(pd_context *context) {
  sampler own = {.is_logarithmic = ((const sampler_kind *)context->kernel->data)->is_logarithmic,
                 .range = pd_attr_int(pd_attrs_of(context), "range_max"),
                 .wanted = pd_attr_int(pd_attrs_of(context), "num_sampled")};
  PD_TRY(check_true_classes(context));
  PD_TRY(pd_check_indices("true_classes", context->inputs[0], own.range));
  PD_TRY(pd_output_new(context, 0, PD_DIMS(own.wanted)));
  PD_TRY(pd_take_generator(context, (uint64_t)own.wanted * BLOCKS_PER_CANDIDATE, &own.words.generator));
  PD_TRY(pick_candidates(context, &own, context->outputs[0]->data));
  PD_TRY(output_expected_counts(context, 1, &own, context->inputs[0]));
  return output_expected_counts(context, 2, &own, context->outputs[0]);
}

static pd_status *output_hits(pd_context *context, const class_places *sampled) {
  const pd_tensor *classes = context->inputs[0];
  PD_REQUIRE(classes->sizes[0] <= INT32_MAX, "true_classes has more rows than int32 can number");
  int64_t count = 0;
  for (int64_t i = 0; i < classes->count; i++) count += place_of(sampled, pd_tensor_int(classes, i)) >= 0;
  for (uint32_t output = 0; output < 3; output++) PD_TRY(pd_output_new(context, output, PD_DIMS(count)));
  for (int64_t i = 0, hit = 0; hit < count; i++) {
    int64_t place = place_of(sampled, pd_tensor_int(classes, i));
    if (place < 0) continue;
    ((int32_t *)context->outputs[0]->data)[hit] = (int32_t)(i / classes->sizes[1]);
    ((int64_t *)context->outputs[1]->data)[hit] = place;
    ((float *)context->outputs[2]->data)[hit++] = -FLT_MAX;
  }
  return NULL;
}

// The true classes that are among the candidates, with a weight that removes them from a softmax.
static pd_status *accidental_hits(pd_context *context) {
  const pd_tensor *candidates = context->inputs[1];
  PD_TRY(check_true_classes(context));
  PD_TRY(pd_input_check_rank(context, 1, 1));
  class_places sampled;
  PD_TRY(places_init(&sampled, candidates->count));
  for (int64_t place = candidates->count; place-- > 0;)
    add_place(&sampled, pd_tensor_int(candidates, place), place);
  pd_status *status = output_hits(context, &sampled);
  places_clear(&sampled);
  return status;
}

#define SOURCE(kind, input)           \
  .data = &(const pd_random_source) { \
    kind, input                       \
  }
#define LOGITS "T:type{floats} output_dtype:type{index}=int64"
#define SAMPLER(name, is_logarithmic)                                                                   \
  PD_OP(name,                                                                                           \
        "true_classes:int64 -> sampled_candidates:int64 true_expected_count:float32 "                   \
        "sampled_expected_count:float32",                                                               \
        PD_SEED_ATTRS "num_true:int>=1 num_sampled:int>=1 unique:bool range_max:int>=1",                \
        .compute = sample_candidates, .data = &(const sampler_kind){{PD_FROM_NODE, 0}, is_logarithmic}, \
        PD_NODE_STREAM)

static const pd_op_def ops[] = {
    PD_OP("RandomShuffle", "value:T -> output:T", PD_SEED_ATTRS "T:type", .compute = shuffle,
          SOURCE(PD_FROM_NODE, 0), PD_NODE_STREAM),
    PD_OP("StatelessShuffle", "value:T key:uint64 counter:uint64 alg:int32 -> output:T", "T:type",
          .compute = shuffle, SOURCE(PD_FROM_KEY, 1)),
    PD_OP("Multinomial", "logits:T num_samples:int32 -> output:output_dtype", PD_SEED_ATTRS LOGITS,
          .compute = multinomial, SOURCE(PD_FROM_NODE, 0), PD_NODE_STREAM),
    PD_OP("StatelessMultinomial", "logits:T num_samples:int32 seed:Tseed -> output:output_dtype",
          LOGITS " Tseed:type{index}=int64", .compute = multinomial, SOURCE(PD_FROM_SEED, 2)),
    SAMPLER("UniformCandidateSampler", false),
    SAMPLER("LogUniformCandidateSampler", true),
    // It has seeds, but draws nothing.
    PD_OP("ComputeAccidentalHits",
          "true_classes:int64 sampled_candidates:int64 -> indices:int32 ids:int64 weights:float32",
          PD_SEED_ATTRS "num_true:int", .compute = accidental_hits),
};
PD_OP_FAMILY(choice, ops);
