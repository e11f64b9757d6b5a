"""C programs that call an export."""

import re

import numpy as np

CALLER = r"""
#include <stdio.h>
#include "net.h"

int main(int given, char **arguments) {
    net_handle *net;
    net_status status = net_open(&net, arguments[1], given > 2 ? atoi(arguments[2]) : 0);
    FILE *input = fopen("input", "rb");
    %s
    net_close(net);
    fclose(input);
    fputs(net_message(status), stderr);
    return status;
}
"""


def caller(header):
    """A program that reads every input from a file, runs twice, and writes every output."""
    arrays = re.findall(r"(\w+) \*((?:in|out)_\w+)", re.search(r"net_run\(.*\);", header.read_text())[0])
    lines = [f"static {type} {name}[NET_{name}_COUNT];" for type, name in arrays]
    lines += [f"if (!fread({name}, sizeof {name}, 1, input)) return 99;" for _, name in arrays if name[0] == "i"]
    lines += [f"if (!status) status = net_run(net, {', '.join(name for _, name in arrays)});"] * 2
    return CALLER % "\n".join(lines + [f"fwrite({n}, sizeof {n}, 1, stdout);" for _, n in arrays if n[0] == "o"])


def called(files, inputs, tools, *flags, threads=3):
    folder = files.header.parent
    (folder / "input").write_bytes(b"".join(np.ascontiguousarray(x).tobytes() for x in inputs))
    tools.build(folder, caller(files.header), "-std=c99", files.object, *flags)
    result = tools.run(folder, files.weights, threads)
    assert result.returncode == 0, result.stderr
    return result.stdout


GENERATOR = r"""
    int64_t ids[80], beyond = 258;
    float logits[NET_out_logits_COUNT];
    if (fread(ids, 8, 80, input) != 80) return 99;
    for (int64_t position = 0, count = 77; !status && position < 80; position += count, count = 1) {
        status = net_run(net, position, count, ids + position, logits);
        fwrite(logits, sizeof logits, 1, stdout);
    }
    if (net_run(net, 99, 2, ids, logits) != NET_BAD_ARGUMENT || net_run(net, 0, 0, ids, logits) != NET_BAD_ARGUMENT
        || net_run(net, -1, 1, ids, logits) != NET_BAD_ARGUMENT
        || net_run(net, 0, 1, &beyond, logits) != NET_BAD_ARGUMENT)
        return 98;
"""
