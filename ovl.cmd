@echo off
rem Runs ovl from a checkout, first installing into .venv what the command needs.
setlocal
set "ovl_python="
for %%p in ("py -3.13" "py -3.12" "py -3.11" "py -3.14" "python") do if not defined ovl_python (
    %%~p -c "import sys; sys.exit(sys.version_info[1] not in range(11, 15))" 2>nul && set "ovl_python=%%~p"
)
if not defined ovl_python (
    echo ovl: Python 3.11 to 3.14 is needed 1>&2
    exit /b 1
)
%ovl_python% "%~dp0scripts\install.py" run %* || exit /b 1
"%~dp0.venv\Scripts\ovl.exe" %*
