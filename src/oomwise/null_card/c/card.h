// A CUDA card that keeps account of memory and computes nothing. docs/null-card.md says what it stands in for.
// It includes no CUDA header, so that a C compiler is all that it needs. Handles are plain numbers or our own structs.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API __attribute__((visibility("default")))
#define ALIAS(name, original) API __typeof__(original) name __attribute__((alias(#original)));
// These three leave out the arguments that they ignore, which the calling convention allows.
#define IGNORE(name) API int name(void) { return OK; }
#define LAUNCH(name) API int name(void) { return launch(); }
#define HANDLE(name) API int name(void **handle) { *handle = new_handle(); return OK; }
#define NEEDS(step) do { int status = (step); if (status != OK) return status; } while (0)

#define MIB ((size_t)1 << 20)
#define PAGE_BYTES (2 * MIB)
#define MOST_DEVICES 16
#define MOST_PROCESSES 128
#define CUDA_VERSION 13020

// The runtime and the driver use the same numbers for these.
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
       NOT_READY = 600, NOT_SUPPORTED = 801 };

// The fields of `NullCard` in __init__.py.
typedef struct {
    size_t memory_bytes, context_bytes, hidden_bytes, workspace_bytes, lag_launches, architecture, processors, devices,
        overcommits;
} Card;

typedef struct { int pid; size_t bytes; } Usage;

// card.c. A `device` is an index into the visible devices, and a `physical` one is NVML's.
const Card *card(void);
int start_driver(void);
bool driver_is_started(void);
int start_context(int device);
bool has_context(int device);
int visible_devices(void);
int physical_of(int device);
extern _Thread_local int current_device;
void describe(int physical, char name[static 64], unsigned char uuid[static 16]);
bool take_memory(int device, size_t bytes);
void give_back_memory(int device, size_t bytes);
size_t used_bytes(int physical);
int list_users(int physical, Usage users[static MOST_PROCESSES]);
int fail(int status);
int refuse(const char *name, int status);
const char *last_refusal(void);
void *new_handle(void);

// memory.c
void copy_if_small(void *to, const void *from, size_t bytes);

// streams.c
int launch(void);
int synchronize(void);
