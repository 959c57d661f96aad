// One section of AWS's config or credentials file. Errors never quote the file.
//
// inih is not used, since a session token is longer than the 200 bytes that its usual build allows a line.
#pragma once

#include "common/base/arena.h"
#include "common/base/status.h"

// A list, with the last in the file first. NULL is an empty one.
typedef struct pd_aws_property {
  const char *name;  // one that is indented under another is named "OUTER.INNER"
  const char *value;
  const struct pd_aws_property *next;
} pd_aws_property;

// Puts the properties of the section "[KIND NAME]" in front of `*properties`. `kind` may be NULL, for
// "[NAME]". A path that is NULL or does not exist has none.
PD_MUST_USE pd_status *pd_aws_section_read(const char *path, const char *kind, const char *name,
                                           pd_arena *arena, const pd_aws_property **properties);

// NULL if it is missing or empty.
const char *pd_aws_property_find(const pd_aws_property *properties, const char *name);
