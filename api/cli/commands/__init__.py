"""One module a command, which it exposes as `command`. A keyword takes an underscore: `import_`.

`refold --help` imports them all, so a module imports what is slow or optional inside its command.
"""
