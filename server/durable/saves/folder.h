// The folder of a save. A location is as a client has named it, and every path is confined to --file-root or
// --s3-root before it is used.
#pragma once

#include "common/base/cancel.h"
#include "server/durable/saves/format.h"

// The path of a file in the save, or in the one beside it that has the name `folder`, if that is not empty.
// Free it with pd_free. Errors: those of pd_confine_path.
PD_MUST_USE pd_status *pd_save_path(const char *location, const char *folder, const char *file,
                                    char **out_path);

// The name of the file that a daemon writes for a save. NULL without memory.
PD_MUST_USE char *pd_save_part_name(pd_arena *arena, uint64_t id, uint32_t daemon);

// DATA_LOSS unless a save could have it. Others rely on its messages being there, and on its ranges.
PD_MUST_USE pd_status *pd_check_stored_table(const pd_stored_table *table);
PD_MUST_USE pd_status *pd_check_stored_variable(const pd_stored_variable *variable);
PD_MUST_USE pd_status *pd_check_save_manifest(const pd_save_manifest *manifest);

// Reads and checks it. NOT_FOUND if there is none; DATA_LOSS if it is damaged; UNIMPLEMENTED if it is newer.
PD_MUST_USE pd_status *pd_save_read_manifest(const char *location, pd_cancel *cancel, pd_arena *arena,
                                             pd_save_manifest **out_manifest);

// The DATA_LOSS for a file that is not there.
PD_NEW_ERROR pd_status *pd_save_lacks_file(const pd_stored_extent *extent);

// DATA_LOSS unless each file that a checked manifest names is there, and long enough. It reads none.
PD_MUST_USE pd_status *pd_save_find_files(const char *location, const pd_save_manifest *manifest,
                                          pd_cancel *cancel);

// Writes the manifest, which makes the save complete. Only then does it remove the folder's other parts:
// those of the save that it replaces, and of any that were interrupted. It leaves those that a save beside
// this one builds on.
PD_MUST_USE pd_status *pd_save_publish(const char *location, const pd_save_manifest *manifest,
                                       pd_cancel *cancel);

// The names of the folders in `location`, in no order.
PD_MUST_USE pd_status *pd_save_list_folders(const char *location, pd_cancel *cancel, pd_arena *arena,
                                            char ***out_names, size_t *out_count);
