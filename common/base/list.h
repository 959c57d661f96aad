// An intrusive doubly-linked list. A zeroed list is empty and a zeroed link is in no list. Not thread-safe.
#pragma once

#include "common/base/macros.h"

typedef struct pd_link {
  struct pd_link *previous, *next;
  bool linked;
} pd_link;

typedef struct pd_list {
  pd_link *first, *last;
  size_t count;
} pd_list;

static inline void pd_list_append(pd_list *list, pd_link *link) {
  *link = (pd_link){list->last, NULL, true};
  *(list->last ? &list->last->next : &list->first) = link;
  list->last = link;
  list->count++;
}

static inline void pd_list_remove(pd_list *list, pd_link *link) {
  *(link->previous ? &link->previous->next : &list->first) = link->next;
  *(link->next ? &link->next->previous : &list->last) = link->previous;
  *link = (pd_link){0};
  list->count--;
}

// Removes and returns the first link, or NULL.
static inline pd_link *pd_list_pop(pd_list *list) {
  pd_link *first = list->first;
  if (!first) return NULL;
  list->first = first->next;
  *(first->next ? &first->next->previous : &list->last) = NULL;
  *first = (pd_link){0};
  list->count--;
  return first;
}

static inline void pd_list_move_to_end(pd_list *list, pd_link *link) {
  pd_list_remove(list, link);
  pd_list_append(list, link);
}

// The body may remove the current link.
#define PD_LIST_EACH(link, list)                                                              \
  for (pd_link *link = (list)->first, *link##_next; link && (link##_next = link->next, true); \
       link = link##_next)
