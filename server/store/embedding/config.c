#include "server/store/embedding/config.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "common/base/hash_table.h"
#include "common/embedding/keys.h"
#include "common/tensor/narrowing.h"

#define MOST_DEVIATIONS 5.8F  // No normal initial value is further from the mean.

static const char *const optimizers[] = {"sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl", NULL};
static const char *const initializers[] = {"normal", "uniform", NULL};
static const char *const dtypes[] = {"float32", "bfloat16", "float16", "int8", NULL};

#define CONFIG_FIELD(field, ...) \
  { .name = #field, .offset = offsetof(pd_embedding_config, field), __VA_ARGS__ }
#define INT_FIELD(field, low, high) CONFIG_FIELD(field, .minimum = (double)(low), .maximum = (double)(high))
#define FLOAT_FIELD(field, low, high) \
  CONFIG_FIELD(field, .is_float = true, .minimum = (low), .maximum = (high))
// `names` ends with NULL, so the highest choice is its length less two.
#define CHOICE_FIELD(field, names) \
  CONFIG_FIELD(field, .choices = (names), .maximum = (double)sizeof(names) / sizeof(char *) - 2)

const pd_embedding_field pd_embedding_fields[] = {
    INT_FIELD(dim, 1, PD_EMBEDDING_MAX_DIM),
    CONFIG_FIELD(dtype, .choices = dtypes, .maximum = PD_EMBEDDING_INT8, .is_optional = true,
                 .needs_format_2 = true),
    CONFIG_FIELD(on_disk, .maximum = 1, .is_optional = true, .needs_format_2 = true),
    INT_FIELD(shard_count, 1, PD_MAX_SHARDS),
    INT_FIELD(shard, 0, PD_MAX_SHARDS - 1),
    CHOICE_FIELD(initializer, initializers),
    INT_FIELD(seed, INT64_MIN, INT64_MAX),
    FLOAT_FIELD(init_mean, -FLT_MAX, FLT_MAX),
    FLOAT_FIELD(init_scale, 0, FLT_MAX),
    CHOICE_FIELD(optimizer, optimizers),
    FLOAT_FIELD(initial_accumulator, 0, FLT_MAX),
    FLOAT_FIELD(epsilon, 0, FLT_MAX),
    FLOAT_FIELD(beta1, 0, 1),
    FLOAT_FIELD(beta2, 0, 1),
    FLOAT_FIELD(l1, 0, FLT_MAX),
    FLOAT_FIELD(l2, 0, FLT_MAX),
    CONFIG_FIELD(weight_decay, .is_float = true, .maximum = FLT_MAX, .is_optional = true),
    INT_FIELD(admit_after, 1, 1000000000),
    INT_FIELD(max_age, 0, 1000000000),  // ages have 31 bits, and a sweep must come by before one wraps
    INT_FIELD(max_bytes, 0, INT64_MAX),
    {0},
};

// The field within a config, as an lvalue.
#define FLOAT_VALUE(config, field) (*(float *)((char *)(config) + (field)->offset))
#define INT_VALUE(config, field) (*(int64_t *)((char *)(config) + (field)->offset))

typedef struct value_text {
  char text[32];
} value_text;

static const char *format_value(const pd_embedding_config *config, const pd_embedding_field *field,
                                value_text *buffer) {
  if (field->is_float) {
    snprintf(buffer->text, sizeof buffer->text, "%.7g", FLOAT_VALUE(config, field));
    return buffer->text;
  }
  int64_t number = INT_VALUE(config, field);
  if (field->choices && number >= 0 && (double)number <= field->maximum) return field->choices[number];
  snprintf(buffer->text, sizeof buffer->text, "%" PRId64, number);
  return buffer->text;
}
#define VALUE_TEXT(config, field) format_value(config, field, &(value_text){{0}})

pd_status *pd_embedding_config_choose(pd_embedding_config *config, const pd_embedding_field *field,
                                      pd_bytes choice) {
  if (!choice.size && field->is_optional) choice = pd_bytes_of(field->choices[0]);
  int64_t number = 0;
  while (field->choices[number] && !pd_bytes_is(choice, field->choices[number])) number++;
  PD_REQUIRE(field->choices[number], "there is no %s '%.*s'", field->name, PD_BYTES_ARGS(choice));
  INT_VALUE(config, field) = number;
  return NULL;
}

static pd_status *choose_among(const char *const *choices, pd_embedding_config *config, const char *name) {
  const pd_embedding_field *field = pd_embedding_fields;
  while (field->choices != choices) field++;
  return pd_embedding_config_choose(config, field, pd_bytes_of(name));
}

pd_status *pd_embedding_config_choose_dtype(pd_embedding_config *config, const char *name) {
  return choose_among(dtypes, config, name);
}

pd_status *pd_embedding_config_choose_optimizer(pd_embedding_config *config, const char *name) {
  return choose_among(optimizers, config, name);
}

static pd_status *check_dtype(const pd_embedding_config *config) {
  PD_REQUIRE(config->dtype != PD_EMBEDDING_INT8 || config->optimizer == PD_EMBEDDING_SGD,
             "int8 rows cannot be trained, so they take no optimizer such as %s",
             pd_embedding_optimizer_name(config));
  float deviations = config->initializer == PD_EMBEDDING_NORMAL ? MOST_DEVIATIONS : 1;
  float largest = fabsf(config->init_mean) + deviations * config->init_scale;
  PD_REQUIRE(config->dtype != PD_EMBEDDING_FLOAT16 || largest <= PD_MAX_FLOAT16,
             "the initializer may give values of %g, which overflow float16", largest);
  return NULL;
}

pd_status *pd_embedding_config_check(const pd_embedding_config *config) {
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++) {
    double value = field->is_float ? FLOAT_VALUE(config, field) : (double)INT_VALUE(config, field);
    PD_REQUIRE(value >= field->minimum && value <= field->maximum, "%s must be from %.10g to %.10g, not %s",
               field->name, field->minimum, field->maximum, VALUE_TEXT(config, field));
  }
  PD_REQUIRE(config->shard < config->shard_count, "there is no shard %" PRId64 " among %" PRId64,
             config->shard, config->shard_count);
  PD_REQUIRE(config->beta1 < 1 && config->beta2 < 1, "beta1 and beta2 must be less than 1");
  bool is_adagrad =
      config->optimizer == PD_EMBEDDING_ADAGRAD || config->optimizer == PD_EMBEDDING_ROWWISE_ADAGRAD;
  bool may_divide_by_zero =
      config->optimizer == PD_EMBEDDING_ADAM || (is_adagrad && config->initial_accumulator == 0);
  PD_REQUIRE(!may_divide_by_zero || config->epsilon > 0,
             "epsilon must be more than 0, or a gradient of 0 would give NaN");
  PD_REQUIRE(config->weight_decay == 0 || config->optimizer != PD_EMBEDDING_FTRL,
             "FTRL takes no weight_decay: use its l2");
  return check_dtype(config);
}

pd_status *pd_embedding_config_compare(const pd_embedding_config *existing,
                                       const pd_embedding_config *wanted) {
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++) {
    bool same = field->is_float ? FLOAT_VALUE(existing, field) == FLOAT_VALUE(wanted, field)
                                : INT_VALUE(existing, field) == INT_VALUE(wanted, field);
    if (same) continue;
    return pd_error(PD_FAILED_PRECONDITION, "its %s is %s, not %s", field->name, VALUE_TEXT(existing, field),
                    VALUE_TEXT(wanted, field));
  }
  return NULL;
}

const char *pd_embedding_optimizer_name(const pd_embedding_config *config) {
  return optimizers[config->optimizer];
}

const char *pd_embedding_initializer_name(const pd_embedding_config *config) {
  return initializers[config->initializer];
}

const char *pd_embedding_dtype_name(const pd_embedding_config *config) {
  return dtypes[config->dtype];
}

// The shards of one table may be loaded by different releases, so this can never change.
uint64_t pd_embedding_derived_id(pd_bytes name, const pd_embedding_config *config) {
  const float settings[] = {
      config->initial_accumulator, config->epsilon, config->beta1, config->beta2, config->l1, config->l2,
      config->weight_decay};
  uint64_t id = pd_mix(pd_mix(pd_hash(name, 0) + (uint64_t)config->dim) + (uint64_t)config->optimizer);
  id = pd_hash((pd_bytes){(const char *)settings, sizeof settings}, id);
  return id ? id : 1;
}

size_t pd_embedding_state_size(const pd_embedding_config *config) {
  switch (config->optimizer) {
    case PD_EMBEDDING_SGD: return 0;
    case PD_EMBEDDING_ROWWISE_ADAGRAD: return 1;
    case PD_EMBEDDING_ADAGRAD: return (size_t)config->dim;
    default: return 2 * (size_t)config->dim;
  }
}

// Each mix gives two fractions of 24 bits, and so two values. Normal ones come by the Box-Muller transform.
void pd_embedding_initial_values(const pd_embedding_config *config, int64_t key, float *values) {
  if (config->init_scale == 0) {
    for (int64_t i = 0; i < config->dim; i++) values[i] = config->init_mean;
    return;
  }
  const uint64_t stream = pd_mix(pd_mix((uint64_t)config->seed) ^ (uint64_t)key);
  for (int64_t i = 0; i < config->dim; i += 2) {
    uint64_t bits = pd_mix(stream + (uint64_t)i);
    float u = (float)(int32_t)(bits >> 40) * 0x1p-24F, v = (float)(int32_t)(bits & 0xFFFFFF) * 0x1p-24F;
    float x = 2 * u - 1, y = 2 * v - 1;
    if (config->initializer == PD_EMBEDDING_NORMAL) {
      float radius = sqrtf(-2 * logf(1 - u)), angle = 2 * (float)M_PI * v;
      x = radius * cosf(angle);
      y = radius * sinf(angle);
    }
    values[i] = config->init_mean + config->init_scale * x;
    if (i + 1 < config->dim) values[i + 1] = config->init_mean + config->init_scale * y;
  }
}

void pd_embedding_initial_state(const pd_embedding_config *config, float *state) {
  size_t size = pd_embedding_state_size(config);
  // Sums of squares come first, and start at `initial_accumulator`. Adam has none.
  size_t sums = config->optimizer == PD_EMBEDDING_ADAM ? 0 : PD_MIN(size, (size_t)config->dim);
  for (size_t i = 0; i < size; i++) state[i] = i < sums ? config->initial_accumulator : 0;
}

static json_t *field_to_json(const pd_embedding_config *config, const pd_embedding_field *field) {
  if (field->is_float) return json_real(FLOAT_VALUE(config, field));
  if (field->choices) return json_string(VALUE_TEXT(config, field));
  return json_integer(INT_VALUE(config, field));
}

// Format 1 is an object of fields, and its readers pass over those that they do not know. Format 2 has that
// object as "settings", and its readers refuse them.
json_t *pd_embedding_config_to_json(const pd_embedding_config *config) {
  json_t *object = json_object();
  bool is_format_2 = false;
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++) {
    if (field->needs_format_2 && !INT_VALUE(config, field)) continue;
    is_format_2 |= field->needs_format_2;
    if (json_object_set_new(object, field->name, field_to_json(config, field)) != 0) {
      json_decref(object);
      return NULL;
    }
  }
  return is_format_2 ? json_pack("{si so}", "format", 2, "settings", object) : object;
}

pd_status *pd_embedding_config_from_json(const json_t *object, pd_embedding_config *out_config) {
  const json_t *format = json_object_get(object, "format");
  if (format) object = json_object_get(object, "settings");
  size_t known_count = 0;
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++)
    known_count += json_object_get(object, field->name) != NULL;
  if (format && (json_integer_value(format) != 2 || json_object_size(object) > known_count))
    return pd_error(PD_UNIMPLEMENTED, "the table has settings that need a newer paramd");
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++) {
    const json_t *value = json_object_get(object, field->name);
    if (field->is_float && (json_is_number(value) || (!value && field->is_optional))) {
      FLOAT_VALUE(out_config, field) = (float)json_number_value(value);
    } else if (!value && field->is_optional) {
      INT_VALUE(out_config, field) = 0;
    } else if (field->choices && json_is_string(value)) {
      PD_TRY(pd_embedding_config_choose(out_config, field, pd_bytes_of(json_string_value(value))));
    } else {
      PD_REQUIRE(!field->choices && json_is_integer(value), "%s is missing or of the wrong type",
                 field->name);
      INT_VALUE(out_config, field) = json_integer_value(value);
    }
  }
  return pd_embedding_config_check(out_config);
}
